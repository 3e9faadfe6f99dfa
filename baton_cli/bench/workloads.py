"""The workloads. Requests are greedy and streamed, and all but the guided ones run to `max_tokens`."""

import asyncio
import itertools
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.errors import BatonError
from baton_cli.bench.prose import Prose
from baton_cli.server import Json, Server, text_of

SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string", "maxLength": 40},
        "topic": {"enum": ["syntax", "types", "runtime", "other"]},
        "difficulty": {"type": "integer", "minimum": 1, "maximum": 10},
        "has_example": {"type": "boolean"},
    },
    "required": ["title", "topic", "difficulty", "has_example"],
    "additionalProperties": False,
}


class Timing(NamedTuple):
    text: str
    ttft_s: float
    gaps_s: list[float]
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass
class Client:
    """One workload's run against one server."""

    server: Server
    prose: Prose
    chance: random.Random
    template_tokens: int = 0
    """What the chat template adds to a lone user message."""
    on_answer: Callable[[], None] = lambda: None
    timings: list[Timing] = field(default_factory=list)

    def message(self, role: str, tokens: int) -> Json:
        return {"role": role, "content": self.prose.passage(tokens, self.chance)}

    def prompt(self, tokens: int) -> list[Json]:
        return [self.message("user", max(1, tokens - self.template_tokens))]

    async def ask(self, messages: list[Json], max_tokens: int, schema: Json | None = None) -> Timing:
        request: Json = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": not schema}
        if schema:
            request["response_format"] = {"type": "json_schema", "json_schema": {"name": "summary", "schema": schema}}
        sent_s, times_s, pieces, usage = time.perf_counter(), [], [], None
        async for chunk in self.server.stream_chat(request):
            usage = chunk.get("usage") or usage
            if text := text_of(chunk) + text_of(chunk, "reasoning_content"):
                times_s.append(time.perf_counter())
                pieces.append(text)
        if not usage:
            raise BatonError(f"{self.server.url} reports no usage in its streams, so its tokens cannot be counted")
        gaps_s = [later - earlier for earlier, later in itertools.pairwise(times_s)]
        ttft_s = min(times_s, default=time.perf_counter()) - sent_s
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        self.timings.append(
            Timing("".join(pieces), ttft_s, gaps_s, usage["prompt_tokens"], usage["completion_tokens"], cached)
        )
        self.on_answer()
        return self.timings[-1]

    async def users(self, users: int, each: int, tokens_in: int, tokens_out: int, schema: Json | None = None) -> float:
        """Each user asks again as soon as it is answered. Returns the seconds that it all took."""

        async def user(prompts: list[list[Json]]) -> None:
            for prompt in prompts:
                await self.ask(prompt, tokens_out, schema)

        return await _seconds([user([self.prompt(tokens_in) for _ in range(each)]) for _ in range(users)])

    @property
    def completion_tokens(self) -> int:
        return sum(timing.completion_tokens for timing in self.timings)


class Workload(NamedTuple):
    run: Callable[[Client], Awaitable[float]]
    requests: int
    figure: str
    higher_is_better: bool


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(len(values) * share))] if values else 0.0


async def _seconds(tasks: list[Awaitable[None]]) -> float:
    started_s = time.perf_counter()
    await asyncio.gather(*tasks)
    return time.perf_counter() - started_s


async def solo(client: Client) -> float:
    seconds = await client.users(1, 3, 130, 128)
    return client.completion_tokens / seconds


async def batch(client: Client) -> float:
    seconds = await client.users(16, 2, 130, 128)
    return client.completion_tokens / seconds


async def long(client: Client) -> float:
    await client.users(1, 2, 2000, 8)
    return statistics.mean(timing.ttft_s for timing in client.timings)


async def mixed(client: Client) -> float:
    """Four streams, and after two seconds three long prompts in turn."""
    prompts = [client.prompt(1500) for _ in range(3)]

    async def intrude() -> None:
        await asyncio.sleep(2)
        for prompt in prompts:
            await client.ask(prompt, 1)

    streams = asyncio.gather(*(client.ask(client.prompt(60), 256) for _ in range(4)))
    timings, _ = await asyncio.gather(streams, intrude())
    return percentile([gap_s for timing in timings for gap_s in timing.gaps_s], 0.99)


async def agents(client: Client) -> float:
    """Six sessions of four turns under one system prompt, with each answer sent back in the next turn."""
    system = client.message("system", 768)

    async def session(turns: list[Json]) -> None:
        messages = [system]
        for turn in turns:
            answer = await client.ask([*messages, turn], 48)
            messages += [turn, {"role": "assistant", "content": answer.text}]

    seconds = await _seconds([session([client.message("user", 140) for _ in range(4)]) for _ in range(6)])
    return len(client.timings) / seconds


async def guided(client: Client) -> float:
    seconds = await client.users(8, 3, 100, 128, SCHEMA)
    return len(client.timings) / seconds


async def streams(client: Client) -> float:
    seconds = await client.users(128, 4, 100, 256)
    return client.completion_tokens / seconds


async def history(client: Client) -> float:
    """Conversations that start at 44 messages and 5,000 tokens, and grow by an answer and a question at a time."""

    async def conversation(messages: list[Json], questions: list[Json]) -> None:
        for question in questions:
            answer = await client.ask([*messages, question], 8)
            messages += [question, {"role": "assistant", "content": answer.text}]

    def opening() -> list[Json]:
        return [client.message(role, 108) for role in ("user", "assistant") * 22]

    seconds = await _seconds(
        [conversation(opening(), [client.message("user", 40) for _ in range(12)]) for _ in range(32)]
    )
    return len(client.timings) / seconds


async def crowd(client: Client) -> float:
    seconds = await client.users(2048, 1, 100, 256)
    return client.completion_tokens / seconds


MODEL_WORKLOADS = {
    "solo": Workload(solo, 3, "tokens/s", higher_is_better=True),
    "batch": Workload(batch, 32, "tokens/s", higher_is_better=True),
    "long": Workload(long, 2, "TTFT, s", higher_is_better=False),
    "mixed": Workload(mixed, 7, "p99 gap, s", higher_is_better=False),
    "agents": Workload(agents, 24, "requests/s", higher_is_better=True),
    "guided": Workload(guided, 24, "requests/s", higher_is_better=True),
}
FRONT_END_WORKLOADS = {
    "streams": Workload(streams, 512, "tokens/s", higher_is_better=True),
    "history": Workload(history, 384, "requests/s", higher_is_better=True),
    "crowd": Workload(crowd, 2048, "tokens/s", higher_is_better=True),
}
"""For simulated workers, or fast GPUs. They run only when named."""
WORKLOADS = MODEL_WORKLOADS | FRONT_END_WORKLOADS
