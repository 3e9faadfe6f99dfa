"""The worker's gRPC service: orders in, one report for each step out."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc

from baton import worker_pb2 as pb
from baton.errors import BadRequest
from baton.grammar import GrammarCompiler, GrammarError
from baton.protocol import ORCHESTRATOR_SILENCE_S, WRONG_TOKEN, has_token
from baton.record import Record
from baton.worker_pb2_grpc import WorkerServicer
from worker_engine.batch import HandedBack, StepReport
from worker_engine.engine import Engine
from worker_engine.job import Job, State
from worker_engine.loans import Loans
from worker_engine.outbox import Outbox

GRAMMAR_THREADS = 2
FAILURE_KINDS: dict[type, pb.Failure.Kind] = {BadRequest: pb.Failure.BAD_REQUEST, HandedBack: pb.Failure.HANDED_BACK}


@dataclass(eq=False)
class Session:
    """One orchestrator's stream, and the jobs that it owns."""

    context: grpc.ServicerContext
    outbox: Outbox = field(default_factory=Outbox)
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
        yield pb.Report(hello=self._hello, load=self._load, cache=[holdings])
        for report in session.outbox:
            if report or not self.stuck:
                yield report or pb.Report(load=self._load)

    def publish(self, step: StepReport) -> None:
        everyone, self._load = step.cache is not None or step.load != self._load, step.load
        for session in list(self._sessions):
            if (own := step.of(session)).has_news or everyone:
                with session.outbox.writing() as report:
                    _write(own, report)
            for job in [job for job, _ in own.drawn if job.sequence.finish_reason] + [job for job, _ in own.failures]:
                session.jobs.pop(job.leg, None)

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
            session.outbox.close()

    def _resume(self, session: Session, resumes: list[pb.Resume]) -> None:
        block_size = self._hello.fingerprint.tokens_per_block
        plain = []
        for resume in resumes:
            record = Record.from_wire(resume.record)
            job = Job(record, block_size, resume.leg, session, list(resume.lenders), resume.reserve, resume.history)
            job.windows = tuple(self._hello.fingerprint.windows)
            session.jobs[job.leg] = job
            job.keys(0, job.trunk)  # Hashed here, so that the step loop need not.
            if job.record.grammar:
                self._compilers.submit(self._add_guided, job)
            else:
                plain.append(job)
        if plain:
            with self._engine.scheduling() as scheduler:
                for job in plain:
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


def _write(step: StepReport, report: pb.Report) -> None:
    report.load.CopyFrom(step.load)
    report.cache.extend([step.cache] if step.cache else [])
    report.reserved.extend([job.leg for job in step.reserved])
    report.progress.update({job.leg: computed for job, computed in step.progress})
    report.freed.update({truncation: blocks for _, truncation, blocks in step.freed})
    for _, started, when_s in step.started:
        started.age_s = time.monotonic() - when_s
        report.started.append(started)
    report.token_legs.extend([job.leg for job, sample in step.drawn for _ in sample.tokens])
    report.tokens.extend([token for _, sample in step.drawn for token in sample.tokens])
    for job, sample in step.drawn:
        if sample.moves:
            report.branchings.add(leg=job.leg, moves=sample.moves, scores=sample.scores)
        elif sample.scores:
            report.scores.add(leg=job.leg, scores=sample.scores)
    report.parked.extend([job.leg for job in step.parked])
    for job, error in step.failures:
        report.failures.add(leg=job.leg, message=str(error), kind=FAILURE_KINDS.get(type(error)))
