"""Sends arrivals to each server in turn, on time whatever is still under way, and reports goodput."""

import asyncio
import functools
import random
import time

import uvloop

from baton.errors import BatonError
from baton_cli.bench.arrivals import Demand, Served, Targets, summarise
from baton_cli.bench.prose import Prose
from baton_cli.bench.report import Outputs, goodput_panels, goodput_table
from baton_cli.bench.run import WARM_UP_TOKENS, Subject
from baton_cli.bench.traces import Arrival
from baton_cli.bench.workloads import Client
from baton_cli.server import Json, connect
from baton_cli.terminal import say, stage


def run_replay(subject: Subject, demand: Demand, targets: Targets, outputs: Outputs) -> None:
    arrivals, summaries = demand.arrivals(subject.seed), {}
    for url in subject.urls:
        with stage(f"Sending {len(arrivals):,} requests to {url} over {arrivals[-1].at_s:,.0f} s"):
            summaries[url.rpartition("://")[2]] = summarise(
                uvloop.run(_replay(subject, url, arrivals)), len(arrivals), targets
            )
    outputs.write(
        {"seed": subject.seed, "results": summaries}, goodput_table("Server", summaries), goodput_panels(summaries)
    )


async def _replay(subject: Subject, url: str, arrivals: list[Arrival]) -> list[Served]:
    async with connect(url, subject.model) as server:
        prose, errors = Prose(subject.text, subject.tokenizer or server.model), list[BatonError]()
        client = Client(server, prose, random.Random(subject.seed))
        template_tokens = (await client.ask(client.prompt(WARM_UP_TOKENS), 2)).prompt_tokens - WARM_UP_TOKENS

        @functools.cache
        def text(name: int, tokens: int) -> str:
            """It starts with its name, so that only equal names share a prefix, however little prose there is."""
            return prose.passage(tokens, random.Random(f"{subject.seed} {name}"), f"{name} ")

        def prompt(arrival: Arrival) -> list[Json]:
            """The trace's length includes the template's tokens."""
            (name, tokens), *later = arrival.blocks
            content = " ".join(text(*block) for block in [(name, max(1, tokens - template_tokens)), *later])
            return [{"role": "user", "content": content}]

        async def send(arrival: Arrival, messages: list[Json]) -> Served | None:
            await asyncio.sleep(started_s + arrival.at_s - time.perf_counter())
            try:
                timing = await client.ask(messages, arrival.output_tokens)
            except BatonError as error:
                errors.append(error)
                return None
            gap_s = sum(timing.gaps_s) / max(1, timing.completion_tokens - 1)
            return Served(
                time.perf_counter() - started_s, timing.ttft_s, gap_s, timing.prompt_tokens, timing.cached_tokens
            )

        prompts = list(map(prompt, arrivals))
        started_s = time.perf_counter()
        served = await asyncio.gather(*map(send, arrivals, prompts))
    if errors:
        say(f"{len(errors):,} requests failed; the first: {errors[0]}", "yellow")
    return list(filter(None, served))
