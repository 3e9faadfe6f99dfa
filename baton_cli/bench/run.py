"""Runs each workload against each server in turn, with the same prompts, and reports."""

import contextlib
import functools
import random
from pathlib import Path
from typing import NamedTuple

import uvloop
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from baton.errors import BatonError
from baton_cli.bench.prose import Prose
from baton_cli.bench.report import Bars, Outputs
from baton_cli.bench.workloads import MODEL_WORKLOADS, SCHEMA, WORKLOADS, Client, percentile
from baton_cli.server import Json, connect
from baton_cli.terminal import console

WARM_UP_TOKENS = 32


class Subject(NamedTuple):
    """The servers to measure, and where their prompts come from."""

    urls: list[str]
    model: str | None
    tokenizer: str | None
    text: Path | None
    seed: int


def run_benchmark(subject: Subject, names: list[str] | None, outputs: Outputs) -> None:
    names = [name for given in names or MODEL_WORKLOADS for name in given.split(",")]
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise BatonError(f"there is no workload {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    results = uvloop.run(_measure(subject, names))
    panels = [
        Bars(
            f"{name}: {WORKLOADS[name].figure}",
            {each["url"]: each["value"] for each in results if each["workload"] == name},
        )
        for name in names
    ]
    outputs.write({"seed": subject.seed, "results": results}, _table(results, compares=len(subject.urls) > 1), panels)


async def _measure(subject: Subject, names: list[str]) -> list[Json]:
    async with contextlib.AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(connect(url, subject.model)) for url in subject.urls]
        prose, seed = Prose(subject.text, subject.tokenizer or servers[0].model), subject.seed
        for server in reversed(servers):
            client = Client(server, prose, random.Random(seed))
            warm_up = await client.ask(client.prompt(WARM_UP_TOKENS), 8, SCHEMA if "guided" in names else None)
        template_tokens = warm_up.prompt_tokens - WARM_UP_TOKENS

        results = []
        columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
        progress = stack.enter_context(Progress(*columns, console=console, refresh_per_second=1, transient=True))
        for name in names:
            for server in servers:
                task = progress.add_task(name, total=WORKLOADS[name].requests)
                advance = functools.partial(progress.advance, task)
                client = Client(server, prose, random.Random(f"{seed} {name}"), template_tokens, advance)
                results.append(_result(name, client, await WORKLOADS[name].run(client)))
        return results


def _result(name: str, client: Client, value: float) -> Json:
    gaps_s = [gap_s for timing in client.timings for gap_s in timing.gaps_s]
    return {
        "workload": name,
        "url": client.server.url,
        "figure": WORKLOADS[name].figure,
        "value": value,
        "requests": len(client.timings),
        "prompt_tokens": sum(timing.prompt_tokens for timing in client.timings),
        "completion_tokens": client.completion_tokens,
        "ttft_p50_s": percentile([timing.ttft_s for timing in client.timings], 0.5),
        "gap_p50_s": percentile(gaps_s, 0.5),
        "gap_p99_s": percentile(gaps_s, 0.99),
    }


def _table(results: list[Json], *, compares: bool) -> Table:
    table = Table(
        "Workload", *["Server"] * compares, "Result", "Figure", "TTFT p50", "Gap p50", *["Lead"] * compares, box=None
    )
    firsts: dict[str, Json] = {}
    for result in results:
        first = firsts.setdefault(result["workload"], result)
        ratio = first["value"] / result["value"] if first["value"] and result["value"] else float("nan")
        lead = (
            "" if first is result else f"{ratio if WORKLOADS[result['workload']].higher_is_better else 1 / ratio:.2f}×"
        )
        times = f"{result['ttft_p50_s']:.2f} s", f"{result['gap_p50_s'] * 1e3:.1f} ms"
        server = result["url"].partition("://")[2]
        table.add_row(
            result["workload"],
            *[server] * compares,
            f"{result['value']:.4g}",
            result["figure"],
            *times,
            *[lead] * compares,
        )
    return table
