"""A timing model fitted to a running cluster, from a few requests that each bring out one of its terms."""

import asyncio
import random
import statistics

from baton_cli.bench.prose import Prose
from baton_cli.bench.workloads import Client
from baton_cli.server import connect
from worker_engine.timing import OVERHEAD_S, Timing

SHORT, LONG, OUTPUT, CROWD = 256, 1536, 33, 16


async def fit(url: str) -> Timing:
    """The cluster should be idle, with one generation worker that does not draft."""
    async with connect(url) as server:
        client = Client(server, Prose(None, server.model), random.Random())

        async def measure(tokens: int, users: int = 1) -> tuple[float, float, float]:
            """The prompt's tokens, its time, and a decode step's."""
            prompt = client.prompt(tokens)
            timings = await asyncio.gather(*(client.ask(prompt, OUTPUT) for _ in range(users)))
            gaps_s = [gap_s for timing in timings for gap_s in timing.gaps_s] or [0]
            return timings[0].prompt_tokens, timings[0].ttft_s, statistics.median(gaps_s)

        async def median_of_three(tokens: int, users: int = 1) -> list[float]:
            return list(map(statistics.median, zip(*[await measure(tokens, users) for _ in range(3)], strict=True)))

        short, short_s, step_s = await median_of_three(SHORT)
        long, long_s, late_step_s = await median_of_three(LONG)
        _, _, crowded_step_s = await median_of_three(SHORT, CROWD)
    pair_s = max(0, 2 * (long_s / long - short_s / short) / (long - short))
    key_s, token_s = max(0, (late_step_s - step_s) / (long - short)), short_s / short - pair_s * short / 2
    weights_s = max(0, step_s - OVERHEAD_S - key_s * short)
    plain_s = OVERHEAD_S + max(weights_s, CROWD * token_s) + CROWD * short * key_s
    return Timing(weights_s, token_s, key_s, pair_s, max(0, (crowded_step_s - plain_s) / (CROWD - 1)))
