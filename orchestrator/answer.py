"""One request's answer under way. It owns the request's relays: on leaving it, every worker is told to let go."""

import asyncio
import functools
import time
from typing import NamedTuple, Self

from baton.block_keys import root_key
from baton.chain import Chain
from baton.errors import QueueFull
from orchestrator.choice import Choice, Delta
from orchestrator.intake import Question
from orchestrator.materialization import Materialization
from orchestrator.relay import Relay, Track
from orchestrator.routers import Pin


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Answer:
    def __init__(self, track: Track, question: Question, arrived_s: float) -> None:
        self.records = question.records
        self.tokenizer = question.reading.tokenizer
        self.choices: list[Choice] = []
        self._pin = Pin()
        for prompt, record in zip(question.prompts, self.records, strict=True):
            conversation = root_key(record.cache_salt) + (question.conversation.encode() or prompt.opening())
            for place in range(len(record.sequences)):
                chain = Chain(record, question.block_size, place=place, hashed=list(prompt.keys))
                relay = Relay(
                    track, chain, prompt, conversation, self._pin, functools.partial(self._wake, len(self.choices))
                )
                self.choices.append(Choice(len(self.choices), relay, question.reading))
        self._track = track
        self.arrived_s, self.accepted_s = arrived_s, time.monotonic()
        self._unfinished: dict[int, asyncio.Task[None]] = {}
        self._unread: set[int] = set()
        self._error: BaseException | None = None
        self._changed = asyncio.Event()
        self._begun = False

    def __enter__(self) -> Self:
        track = self._track
        running = sum(link.load.running for link in track.fleet.links.values() if link.state == "ready")
        if len(track.relays) - running >= (limit := track.config.max_queued_requests):
            raise QueueFull(f"{limit:,} requests are waiting already (max_queued_requests); try again shortly")
        for choice in self.choices:
            task = self._unfinished[choice.index] = asyncio.create_task(choice.relay.run())
            task.add_done_callback(functools.partial(self._relay_ended, choice.relay))
            track.relays.add(choice.relay)
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._unfinished.values():
            task.cancel()
        if self._begun:
            for source, tokens in (entry for each in self.materializations for entry in each.sources.items()):
                self._track.metrics.cached_tokens.labels(source).inc(tokens)
            self._track.fleet.hindsight.remember(self.choices[0].relay.chain)

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def usage(self) -> Usage:
        prompt_tokens = sum(len(record.prompt) for record in self.records)
        cached_tokens = sum(each.selected_reuse_prompt_tokens for each in self.materializations)
        return Usage(prompt_tokens, cached_tokens, sum(choice.tokens_read for choice in self.choices))

    @property
    def materializations(self) -> list[Materialization]:
        """For each prompt. Of its choices, the one that reused least was first, and the others reused its work."""
        count = len(self.records[0].sequences)
        found = [choice.relay.materialization for choice in self.choices]
        groups = (filter(None, found[start : start + count]) for start in range(0, len(found), count))
        return [
            min(group, key=lambda each: each.selected_reuse_prompt_tokens, default=Materialization())
            for group in groups
        ]

    def interrupt(self) -> None:
        """Makes a waiting `read` return, with nothing if need be."""
        self._changed.set()

    async def read(self) -> list[Delta]:
        """Waits for news. Tokens stay in the record until they are read, so a slow client costs no buffer."""
        if not self._error:
            await self._changed.wait()
        self._changed.clear()
        unread, self._unread = sorted(self._unread & self._unfinished.keys()), set()
        if self._error and not unread:
            raise self._error
        deltas = [self.choices[index].read() for index in unread]
        for delta in deltas:
            if delta.finish_reason:
                self._unfinished.pop(delta.index).cancel()  # After a stop string, it would go on.
        self._count(deltas)
        return deltas

    def _wake(self, index: int) -> None:
        self._unread.add(index)
        self._changed.set()

    def _relay_ended(self, relay: Relay, task: asyncio.Task[None]) -> None:
        self._track.relays.remove(relay)
        if relay.cuts:
            self._track.fleet.start_truncating(relay.cuts)
        if not task.cancelled() and (error := task.exception()):
            self._error = error
            self._changed.set()

    def _count(self, deltas: list[Delta]) -> None:
        metrics = self._track.metrics
        if deltas and not self._begun:
            self._begun = True
            metrics.time_to_first_token.observe(time.monotonic() - self.arrived_s)
            metrics.prompt_tokens.inc(self.usage.prompt_tokens)
        metrics.generation_tokens.inc(sum(len(delta.tokens) for delta in deltas))
