"""The worker's gRPC service: orders in, one report for each step out."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

import grpc

from baton import worker_pb2 as pb
from baton.errors import BadRequest
from baton.grammar import GrammarCompiler, GrammarError
from baton.protocol import HEARTBEAT_S, ORCHESTRATOR_SILENCE_S, WRONG_TOKEN, has_token
from baton.record import Record
from baton.worker_pb2_grpc import WorkerServicer
from worker_engine.batch import HandedBack, StepReport
from worker_engine.engine import Engine
from worker_engine.job import Job, State
from worker_engine.loans import Loans

GRAMMAR_THREADS = 2
MESSAGE_GAP_S = 0.002
"""Steps that follow each other faster share a message, which costs both ends more than the step's tokens do."""
FAILURE_KINDS: dict[type, pb.Failure.Kind] = {BadRequest: pb.Failure.BAD_REQUEST, HandedBack: pb.Failure.HANDED_BACK}


@dataclass(eq=False)
class Session:
    """One orchestrator's stream, and the jobs that it owns."""

    context: grpc.ServicerContext
    outbox: SimpleQueue[pb.Report | None] = field(default_factory=SimpleQueue)
    jobs: dict[int, Job] = field(default_factory=dict)
    heard_s: float = field(default_factory=time.monotonic)


class WorkerService(WorkerServicer):
    def __init__(self, engine: Engine, loans: Loans, grammars: GrammarCompiler, hello: pb.Hello, token: str) -> None:
        self.stuck = False
        """While the step loop is stuck the worker sends no heartbeats, and so looks as dead as it is."""
        self._engine = engine
        self._loans = loans
        self._grammars = grammars
        self._hello = hello
        self._token = token
        self._sessions: set[Session] = set()
        self._load = pb.Load()
        self._compilers = ThreadPoolExecutor(GRAMMAR_THREADS, "grammar")

    def Borrow(self, asks: Iterator[pb.Ask], context: grpc.ServicerContext) -> Iterator[pb.Loan]:
        self._authenticate(context)
        return self._loans.lend(asks, context)

    def Attach(self, orders: Iterator[pb.Orders], context: grpc.ServicerContext) -> Iterator[pb.Report]:
        self._authenticate(context)
        if self.stuck:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the worker's step loop is stuck")
        session = Session(context)
        self._sessions.add(session)
        threading.Thread(target=self._obey, args=(session, orders), name="orders", daemon=True).start()
        with self._engine.scheduling() as scheduler:
            holdings = scheduler.cache.holdings()
        yield pb.Report(hello=self._hello, load=self._load, cache=holdings)
        for report in _paced(session.outbox):
            if report or not self.stuck:
                yield report or pb.Report(load=self._load)

    def publish(self, step: StepReport) -> None:
        reports: defaultdict[Session, pb.Report] = defaultdict(pb.Report)
        for job in step.reserved:
            reports[job.owner].reserved.append(job.leg)
        for job, computed in step.progress:
            reports[job.owner].progress[job.leg] = computed
        for session, truncation, blocks in step.freed:
            reports[session].freed[truncation] = blocks
        for job, started, when_s in step.started:
            started.age_s = time.monotonic() - when_s
            reports[job.owner].started.append(started)
        for job, sample in step.drawn:
            report = reports[job.owner]
            report.token_legs.extend([job.leg] * len(sample.tokens))
            report.tokens.extend(sample.tokens)
            if sample.moves:
                report.moves[job.leg].CopyFrom(sample.moves)
            if sample.scores:
                report.scores.add(leg=job.leg, scores=sample.scores)
            if job.state is State.ENDED:
                job.owner.jobs.pop(job.leg, None)
        for job in step.parked:
            reports[job.owner].parked.append(job.leg)
        for job, error in step.failures:
            reports[job.owner].failures.add(leg=job.leg, message=str(error), kind=FAILURE_KINDS.get(type(error)))
            job.owner.jobs.pop(job.leg, None)

        everyone = step.cache is not None or step.load != self._load
        self._load = step.load
        for session in list(self._sessions if everyone else reports):
            reports[session].MergeFrom(pb.Report(load=step.load, cache=step.cache))
            session.outbox.put(reports[session])

    def drop_silent_sessions(self) -> None:
        for session in list(self._sessions):
            if time.monotonic() - session.heard_s > ORCHESTRATOR_SILENCE_S:
                session.context.cancel()

    def _authenticate(self, context: grpc.ServicerContext) -> None:
        if not has_token(context.invocation_metadata(), self._token):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_TOKEN)

    def _obey(self, session: Session, stream: Iterator[pb.Orders]) -> None:
        try:
            with contextlib.suppress(grpc.RpcError):
                for orders in stream:
                    session.heard_s = time.monotonic()
                    self._resume(session, list(orders.resumes))
                    self._amend(session, orders)
        finally:
            self._sessions.discard(session)
            self._amend(session, pb.Orders(cancels=list(session.jobs)))
            session.outbox.put(None)

    def _resume(self, session: Session, resumes: list[pb.Resume]) -> None:
        block_size = self._hello.fingerprint.tokens_per_block
        for resume in resumes:
            record = Record.from_wire(resume.record)
            job = Job(record, block_size, resume.leg, session, list(resume.lenders), resume.reserve, resume.history)
            job.windows = tuple(self._hello.fingerprint.windows)
            session.jobs[job.leg] = job
            job.keys(0, job.trunk)  # Hashed here, so that the step loop need not.
            if job.record.grammar:
                self._compilers.submit(self._add_guided, job)
            else:
                with self._engine.scheduling() as scheduler:
                    scheduler.add(job)

    def _add_guided(self, job: Job) -> None:
        if job.state is State.ENDED:
            return
        try:
            job.constraints = [self._grammars.compile(job.record.grammar)]
            job.constraints[0].allowed(job.sequence.tokens)  # Replayed here, for the same reason.
        except GrammarError as error:
            with self._engine.scheduling() as scheduler:
                scheduler.fail(job, BadRequest(f"its grammar could not be followed: {error}"))
        else:
            with self._engine.scheduling() as scheduler:
                scheduler.add(job)

    def _amend(self, session: Session, orders: pb.Orders) -> None:
        if not (orders.offers or orders.cancels or orders.truncations):
            return
        with self._engine.scheduling() as scheduler:
            for offer in orders.offers:
                if job := session.jobs.get(offer.leg):
                    scheduler.offer(job, offer)
            for leg in orders.cancels:
                if job := session.jobs.pop(leg, None):
                    scheduler.end(job)
            for truncation in orders.truncations:
                scheduler.truncate(session, truncation)


def _paced(outbox: SimpleQueue[pb.Report | None]) -> Iterator[pb.Report | None]:
    """Gives None when a heartbeat is due, and ends when the outbox has None."""
    sent_s = 0.0
    while True:
        try:
            first = outbox.get(timeout=HEARTBEAT_S)
        except Empty:
            yield None
            continue
        if (early_s := sent_s + MESSAGE_GAP_S - time.monotonic()) > 0:
            time.sleep(early_s)
        later = [outbox.get() for _ in range(outbox.qsize())]
        if first is None or any(each is None for each in later):
            return
        first.later.extend(filter(None, later))
        sent_s = time.monotonic()
        yield first
