"""Carries one sequence, or a whole beam search, to its end, through however many workers that takes.

Every attempt is the same: a context worker computes what the record knows and draws one token, then a generation
worker borrows the blocks and goes on. After a worker's death the record is merely longer.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, field

from baton import worker_pb2 as pb
from baton.chain import Chain
from baton.config.schema import Config
from baton.errors import Unavailable
from orchestrator.claims import Claim, Claims
from orchestrator.fleet import Fleet
from orchestrator.leg import Leg, Moved, WorkerLost
from orchestrator.link import Link
from orchestrator.materialization import Materialization, Outlook
from orchestrator.metrics import Metrics
from orchestrator.prompts import Prompt
from orchestrator.routers import Fare, Pin
from orchestrator.wakes import Wakes

TRIAL_TOKENS = 2
"""One from a worker of each role. A request that kills workers resumes where it killed the last, and does it again."""


@dataclass
class Track:
    """What all relays share."""

    config: Config
    fleet: Fleet
    metrics: Metrics
    relays: set["Relay"] = field(default_factory=set)
    """Those under way, waiting or running."""
    claims: Claims = field(default_factory=Claims)
    wakes: Wakes = field(default_factory=Wakes)
    trial: asyncio.Lock = field(default_factory=asyncio.Lock)


class Relay:
    def __init__(
        self, track: Track, chain: Chain, prompt: Prompt, conversation: bytes, pin: Pin, notify: Callable[[], None]
    ) -> None:
        self.chain = chain
        self.record = chain.record
        self.materialization: Materialization | None = None
        """That of the prefill that drew the first token."""
        self.workers: dict[str, str] = {}
        """The latest of each role."""
        self.ends_s: dict[str, float] = {}
        """When each stage first ended."""
        self.losses = self.resumes = 0
        self.cuts: list[pb.Cut] = []
        """Truncations that passed over it, and are repeated when it ends."""
        self._track = track
        self._prompt = prompt
        self._conversation = conversation
        self._pin = pin
        self._notify = notify
        self._outlook = Outlook(0, 0, reuses_blocks=True)
        self._claim: Claim | None = None
        self._offer: Callable[[int], None] | None = None
        self._moves: pb.Moves | None = None
        self._last_token_s = 0.0
        self._trial_ends_at: int | None = None

    async def run(self) -> None:
        while not self.chain.sequence.finish_reason:
            try:
                async with self._on_trial_if_last_try():
                    await self._attempt()
            except (WorkerLost, Moved) as cause:
                self.resumes += 1
                self._track.metrics.resumes.labels(cause.reason).inc()

    def on_start(self, started: pb.Started) -> None:
        self.ends_s.setdefault("hand_off" if self.chain.sequence.tokens else "queue", time.monotonic() - started.age_s)
        if not self.chain.sequence.tokens:
            hindsight = self._track.fleet.hindsight
            self.materialization = Materialization.of(started, self._outlook, self.chain, self._prompt, hindsight)

    def on_progress(self, computed: int) -> None:
        blocks = min(computed, self.chain.trunk) // self.chain.block_size
        if self._claim:
            self._track.claims.advance(self._claim, blocks)
        if self._offer:
            self._offer(blocks * self.chain.block_size)

    def on_tokens(self, tokens: list[int], scores: Iterable[pb.Score]) -> None:
        self.chain.commit(tokens)
        self.chain.sequence.scores += scores
        self._note_draws(len(tokens))

    def on_moves(self, moves: pb.Moves, scores: Sequence[pb.Score]) -> None:
        self.chain.sequence.scores += scores[: -len(moves.tokens)]  # The prompt's come with the first moves.
        self.chain.branch(moves, scores[-len(moves.tokens) :])
        self._moves = moves
        self._note_draws(1)

    def _note_draws(self, count: int) -> None:
        if self._claim:
            self._track.claims.advance(self._claim, len(self._claim.keys))
            self._claim = self._offer = None
        now_s = time.monotonic()
        if not self._last_token_s:
            self.ends_s["prefill"] = self._last_token_s = now_s
            count -= 1
        if count:
            self._track.metrics.inter_token_latency.observe((now_s - self._last_token_s) / count, count)
        self._last_token_s = now_s
        if self._trial_ends_at is not None and len(self.chain.sequence.tokens) >= self._trial_ends_at:
            self._end_trial()
        if not self.record.beam_width or self.chain.sequence.finish_reason:  # Until the end, any beam may lose.
            self._notify()

    async def _attempt(self) -> None:
        fare = Fare(self.chain.reusable_keys(), self._conversation, self._pin)
        async with self._queueing():
            self._claim, self._offer = await self._stake_claim(fare), None
        with self._track.claims.hold(self._claim):
            await self._route(fare, self.chain.known - self._claim.start * self.chain.block_size)

    async def _stake_claim(self, fare: Fare) -> Claim:
        """On the blocks that no worker holds, once no other request is about to compute the first of them."""
        fleet, block_size = self._track.fleet, self.chain.block_size
        while True:
            keys = fare.keys if fleet.reuses_blocks else []
            claim = Claim(keys, fleet.most_held(fare) // block_size, self.record.priority)
            if not (ahead := self._track.claims.ahead_of(claim, block_size)):
                return claim
            await ahead.advanced.wait()

    async def _route(self, fare: Fare, uncached: int) -> None:
        config, fleet = self._track.config, self._track.fleet
        conditional = config.conditional_disagg_config
        stays_local = conditional and uncached <= conditional.max_local_prefill_length
        context = None if stays_local else await fleet.choose_context(fare, self.chain.footprint(self.chain.known))
        outlasts_prefill = self.record.sampling.max_tokens - len(self.chain.sequence.tokens) > 1
        if context is None:
            with self._prefill_leg(await fleet.choose_generation(fare, None), fare) as leg:
                await self._to_the_end(leg)
        elif config.schedule_style == "generation_first" and outlasts_prefill:
            await self._generation_first(context, fare)
        else:
            await self._context_first(context, fare)

    async def _context_first(self, context: Link, fare: Fare) -> None:
        with contextlib.ExitStack() as context_leg:
            await self._to_the_end(context_leg.enter_context(self._prefill_leg(context, fare)))
            if self.chain.sequence.finish_reason:
                return
            generation = await self._track.fleet.choose_generation(fare, context)
            lender = pb.Lender(address=context.address, tokens=self.chain.reusable)
            with self._leg(generation, 0, lenders=[lender]) as leg:
                await self._to_the_end(leg, once_started=context_leg.close)

    async def _generation_first(self, context: Link, fare: Fare) -> None:
        """The prefill starts once there is room for its blocks, and they are pulled as they are computed."""
        generation = await self._track.fleet.choose_generation(fare, context)
        with self._leg(generation, 0, reserve=True) as leg, contextlib.ExitStack() as context_leg:

            def offer(tokens: int, token: int | None = None, moves: pb.Moves | None = None) -> None:
                lender = pb.Lender(address=context.address, tokens=tokens)
                generation.offer(pb.Offer(leg=leg.id, lender=lender, token=token, moves=moves))

            async with self._queueing():
                await leg.until("admitted")
            if context.state != "ready":  # It was lost during the wait, so the attempt starts over.
                return
            prefill = context_leg.enter_context(self._prefill_leg(context, fare))
            self._offer = offer
            await self._to_the_end(prefill)
            if not self.chain.sequence.finish_reason:
                offer(self.chain.reusable, None if self._moves else self.chain.sequence.tokens[-1], self._moves)
                await self._to_the_end(leg, once_started=context_leg.close)

    def _prefill_leg(self, link: Link, fare: Fare) -> contextlib.AbstractContextManager[Leg]:
        fleet = self._track.fleet
        lenders, best = fleet.lenders(fare, link), fleet.most_held(fare)
        self._outlook = Outlook(best, lenders[0].tokens if lenders else 0, link.hello.reuses_blocks)
        return self._leg(link, self.chain.known - best, lenders=lenders)

    def _leg(
        self, link: Link, prefill_tokens: int, *, lenders: Iterable[pb.Lender] = (), reserve: bool = False
    ) -> contextlib.AbstractContextManager[Leg]:
        self.workers[link.role] = link.name
        resume = pb.Resume(record=self.record.to_wire(self.chain.sequence), lenders=lenders, reserve=reserve)
        resume.history = self._prompt.history(
            messages=link.role == "generation",
            stripped=self._track.config.gen_strip_message_history,
            every_file=prefill_tokens > 0,
        )
        return link.leg(self, resume, prefill_tokens)

    async def _to_the_end(self, leg: Leg, once_started: Callable[[], None] = lambda: None) -> None:
        async with self._queueing():
            await leg.until("started")
        once_started()
        await leg.until("over")

    @contextlib.asynccontextmanager
    async def _queueing(self) -> AsyncIterator[None]:
        limit_s = self._track.config.queue_wait_s
        try:
            async with asyncio.timeout(limit_s):
                yield
        except TimeoutError:
            raise Unavailable(f"the request waited {limit_s:g} s (queue_wait_s) for room on a worker") from None

    @contextlib.asynccontextmanager
    async def _on_trial_if_last_try(self) -> AsyncIterator[None]:
        """Requests on their last try start one at a time, so that one that kills workers fails alone."""
        max_retries = self._track.config.max_retries
        if self.losses == max_retries > 0:
            await self._track.trial.acquire()
            self._trial_ends_at = len(self.chain.sequence.tokens) + TRIAL_TOKENS
        try:
            yield
        except WorkerLost as loss:
            singled_out = self._trial_ends_at is not None or loss.suspects == 1 or not max_retries
            if self.losses == max_retries and singled_out:
                raise Unavailable(f"{loss.worker} was lost, and max_retries ({max_retries}) is used up") from None
            if self.losses == loss.most_losses < max_retries:
                self.losses += 1
            raise
        finally:
            self._end_trial()

    def _end_trial(self) -> None:
        if self._trial_ends_at is not None:
            self._trial_ends_at = None
            self._track.trial.release()
