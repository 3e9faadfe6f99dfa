"""One request's answer under way. It owns the request's relays: on leaving it, every worker is told to let go."""

import asyncio
import functools
import time
from typing import NamedTuple, Self

from baton.errors import QueueFull
from orchestrator.choice import Choice, Delta
from orchestrator.intake import Question
from orchestrator.relay import Relay, Track


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Answer:
    def __init__(self, track: Track, question: Question, arrived_s: float) -> None:
        self.records = question.records
        self.tokenizer = question.reading.tokenizer
        self.choices: list[Choice] = []
        for record in self.records:
            for sequence in record.sequences:
                relay = Relay(track, record, sequence, functools.partial(self._wake, len(self.choices)))
                self.choices.append(Choice(len(self.choices), relay, question.reading))
        self._track = track
        self._arrived_s = arrived_s
        self._unfinished: dict[int, asyncio.Task[None]] = {}
        self._unread: set[int] = set()
        self._error: BaseException | None = None
        self._changed = asyncio.Event()
        self._begun = False

    def __enter__(self) -> Self:
        track = self._track
        running = sum(link.load.running for link in track.fleet.links.values() if link.state == "ready")
        if track.sequences - running >= (limit := track.config.max_queued_requests):
            raise QueueFull(f"{limit:,} requests are waiting already (max_queued_requests); try again shortly")
        for choice in self.choices:
            task = self._unfinished[choice.index] = asyncio.create_task(choice.relay.run())
            task.add_done_callback(self._relay_ended)
        track.sequences += len(self.choices)
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._unfinished.values():
            task.cancel()
        if self._begun:
            for source, tokens in self._reuse().items():
                self._track.metrics.cached_tokens.labels(source).inc(tokens)

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def usage(self) -> Usage:
        prompt_tokens = sum(len(record.prompt) for record in self.records)
        return Usage(prompt_tokens, sum(self._reuse().values()), sum(choice.tokens_read for choice in self.choices))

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

    def _relay_ended(self, task: asyncio.Task[None]) -> None:
        self._track.sequences -= 1
        if not task.cancelled() and (error := task.exception()):
            self._error = error
            self._changed.set()

    def _count(self, deltas: list[Delta]) -> None:
        metrics = self._track.metrics
        if deltas and not self._begun:
            self._begun = True
            metrics.time_to_first_token.observe(time.monotonic() - self._arrived_s)
            metrics.prompt_tokens.inc(self.usage.prompt_tokens)
        metrics.generation_tokens.inc(sum(len(delta.tokens) for delta in deltas))

    def _reuse(self) -> dict[str, int]:
        """By source. Of a prompt's choices, the one that reused least was first, and the others reused its work."""
        tokens = dict.fromkeys(("device", "host", "peer"), 0)
        for record in self.records:
            found = [each.relay.reuse for each in self.choices if each.relay.record is record and each.relay.reuse]
            for source, count in min(found, key=lambda reuse: sum(reuse.values()), default={}).items():
                tokens[source] += count
        return tokens
