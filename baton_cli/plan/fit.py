"""A timing model fitted to a running cluster, from a few requests that each bring out one of its terms."""

import asyncio
import random
import statistics
from typing import NamedTuple

import numpy as np

from baton_cli.bench.prose import Prose
from baton_cli.bench.workloads import Client
from baton_cli.server import connect
from worker_engine.timing import OVERHEAD_S, Timing

TINY, SHORT, LONG, OUTPUT, CROWD = 32, 256, 1536, 49, 16
ROUNDS = 5


class Fit(NamedTuple):
    timing: Timing
    template_tokens: int
    """How many tokens at the start of every prompt are cached."""


class Probe(NamedTuple):
    computed_tokens: float
    cached_tokens: float
    prefill_s: float
    step_s: float


async def fit(url: str) -> Fit:
    """The cluster should be idle, with one generation worker that does not draft."""
    async with connect(url) as server:
        client = Client(server, Prose(None, server.model), random.Random())
        # In turns, so that a host whose speed drifts affects each alike.
        rounds = [await _round(client) for _ in range(ROUNDS)]
    return solve(*map(Probe._make, np.median(rounds, axis=0).tolist()))


def solve(short: Probe, long: Probe, crowd: Probe, beside_prefill: Probe) -> Fit:
    further = long.computed_tokens - short.computed_tokens
    short_s, long_s = (each.prefill_s / each.computed_tokens for each in (short, long))
    pair_s, key_s = max(0, 2 * (long_s - short_s) / further), max(0, (long.step_s - short.step_s) / further)
    token_s = short_s - pair_s * short.computed_tokens / 2
    weights_s = max(0, short.step_s - OVERHEAD_S - key_s * short.computed_tokens)
    plain_s = OVERHEAD_S + max(weights_s, CROWD * token_s) + CROWD * (crowd.computed_tokens + OUTPUT / 2) * key_s
    sequence_s = max(0, (crowd.step_s - plain_s) / (CROWD - 1))
    relief = 1 - (short.step_s - beside_prefill.step_s / 2) / weights_s if weights_s else 1
    timing = Timing(weights_s, token_s, key_s, pair_s, sequence_s, min(max(relief, 0), 1))
    return Fit(timing, round(short.cached_tokens))


async def _round(client: Client) -> list[Probe]:
    alone = [await _probe(client, tokens, users) for tokens, users in ((SHORT, 1), (LONG, 1), (TINY, CROWD))]
    beside_prefill, _ = await asyncio.gather(_probe(client, SHORT, 1), client.ask(client.prompt(LONG), 1))
    return [*alone, beside_prefill]


async def _probe(client: Client, tokens: int, users: int) -> Probe:
    timings = await asyncio.gather(*(client.ask(client.prompt(tokens), OUTPUT) for _ in range(users)))
    gaps_s = [gap_s for timing in timings for gap_s in timing.gaps_s] or [0]
    step_s = statistics.median(gaps_s) if users > 1 else statistics.mean(gaps_s)  # A crowd takes time to gather.
    first = timings[0]
    return Probe(first.prompt_tokens - first.cached_tokens, first.cached_tokens, first.ttft_s, step_s)
