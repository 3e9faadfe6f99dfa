"""One request's answer under way. It owns the request's relays: on leaving it, every worker is told to let go."""

import asyncio
import functools
import time
from itertools import groupby, repeat
from typing import NamedTuple, Self

from baton.block_keys import root_key
from baton.chain import Chain
from baton.errors import QueueFull
from baton.record import Record
from orchestrator.choice import Choice, Delta
from orchestrator.intake import Question
from orchestrator.materialization import Materialization
from orchestrator.relay import Relay, Track
from orchestrator.routers import Pin
from orchestrator.wakes import News


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Answer:
    def __init__(self, track: Track) -> None:
        self.id = ""
        self.records: list[Record] = []
        self.choices: list[Choice] = []
        self.arrived_s = self.accepted_s = time.monotonic()
        self._track = track
        self._pin = Pin()
        self._unfinished: dict[int, asyncio.Task[None]] = {}
        self._news = News(track.wakes)
        self._error: BaseException | None = None
        self._counted_records = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._unfinished.values():
            task.cancel()
        if self._counted_records:
            for source, tokens in (entry for each in self.materializations for entry in each.sources.items()):
                self._track.metrics.cached_tokens.labels(source).inc(tokens)
            self._track.fleet.hindsight.remember(self.choices[0].relay.chain)

    def accept(self, answer_id: str) -> None:
        """The last moment at which the request can be refused."""
        track = self._track
        running = sum(link.load.running for link in track.fleet.links.values() if link.state == "ready")
        if len(track.relays) - running >= (limit := track.config.max_queued_requests):
            raise QueueFull(f"{limit:,} requests are waiting already (max_queued_requests); try again shortly")
        self.id, self.accepted_s = answer_id, time.monotonic()

    def ask(self, question: Question) -> list[Choice]:
        """Starts work on it. A transcription asks one question after another."""
        first = len(self.choices)
        self.tokenizer = question.reading.tokenizer
        self.records += question.records
        for prompt, record in zip(question.prompts, question.records, strict=True):
            conversation = root_key(record.cache_salt) + (question.conversation.encode() or prompt.opening())
            for places in [range(question.n)] if record.beam_width else [[place] for place in range(question.n)]:
                indices = range(len(self.choices), len(self.choices) + len(places))
                chain = Chain(record, question.block_size, place=places[0], hashed=list(prompt.keys))
                notify = functools.partial(self._news.tell, indices)
                relay = Relay(self._track, chain, prompt, conversation, self._pin, notify)
                self.choices += [Choice(*each, question.reading) for each in zip(indices, repeat(relay), places)]
                self._unfinished |= dict.fromkeys(indices, self._start(relay))
        return self.choices[first:]

    def has_read(self, choices: list[Choice]) -> bool:
        return not any(choice.index in self._unfinished for choice in choices)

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
        by_record = groupby(self.choices, lambda choice: choice.relay.record)
        groups = (filter(None, (choice.relay.materialization for choice in group)) for _, group in by_record)
        return [
            min(group, key=lambda each: each.selected_reuse_prompt_tokens, default=Materialization())
            for group in groups
        ]

    def interrupt(self) -> None:
        """Makes a waiting `read` return, with nothing if need be."""
        self._news.came.set()

    async def read(self) -> list[Delta]:
        """Waits for news. Tokens stay in the record until they are read, so a slow client costs no buffer."""
        if not self._error:
            await self._news.came.wait()
        self._news.came.clear()
        unread = sorted(self._news.take() & self._unfinished.keys())
        if self._error and not unread:
            raise self._error
        deltas = []
        for index in unread:
            if self.choices[index].exists:
                deltas.append(self.choices[index].read())
            else:
                del self._unfinished[index]
        for delta in deltas:
            if delta.finish_reason:
                self._unfinished.pop(delta.index).cancel()  # After a stop string, it would go on.
        self._count(deltas)
        return deltas

    def _start(self, relay: Relay) -> asyncio.Task[None]:
        task = asyncio.create_task(relay.run())
        task.add_done_callback(functools.partial(self._relay_ended, relay))
        self._track.relays.add(relay)
        return task

    def _relay_ended(self, relay: Relay, task: asyncio.Task[None]) -> None:
        self._track.relays.remove(relay)
        if relay.cuts:
            self._track.fleet.start_truncating(relay.cuts)
        if not task.cancelled() and (error := task.exception()):
            self._error = error
            self._news.came.set()

    def _count(self, deltas: list[Delta]) -> None:
        metrics = self._track.metrics
        if deltas and not self._counted_records:
            metrics.time_to_first_token.observe(time.monotonic() - self.arrived_s)
        if deltas and (uncounted := self.records[self._counted_records :]):
            self._counted_records = len(self.records)
            metrics.prompt_tokens.inc(sum(len(record.prompt) for record in uncounted))
        metrics.generation_tokens.inc(sum(len(delta.tokens) for delta in deltas))
