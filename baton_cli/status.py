"""`baton status`: the status page, in the terminal."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.table import Table
from rich.text import Text

from baton import keys
from baton_cli.server import Json, connect
from baton_cli.terminal import plain

BARS = " ▁▂▃▄▅▆▇█"
CHART_S = 40
WATERFALL_CELLS = 16
STAGES = {"intake": "░", "queue": "·", "prefill": "█", "hand_off": "▒", "decode": "▬"}
STATE_STYLES = {"ready": "green", "lost": "red", "refused": "red"}


def show_status(url: str, *, watch: bool) -> bool:
    """Returns whether the cluster is healthy."""
    console = Console(markup=False, highlight=False, emoji=False)

    async def show() -> bool:
        async with connect(url, key_variable=keys.ADMIN_KEY) as server:
            status = await server.get("/status")
            if watch:
                with Live(console=console, screen=True, auto_refresh=False) as live:
                    while True:
                        live.update(Group(*_parts(await server.get("/status"))), refresh=True)
                        await asyncio.sleep(1)
            console.print(Group(*_parts(status)))
            return not status["problem"]

    with contextlib.suppress(KeyboardInterrupt):
        return asyncio.run(show())
    return True


def _parts(status: Json) -> Iterator[RenderableType]:
    health = (plain(status["problem"]), "red") if status["problem"] else ("healthy", "green")
    yield Text.assemble((plain(status["model"]), "bold"), ": ", health, "\n")
    now, seconds = status["now"], status["seconds"][-CHART_S:]
    for label, figure, key in [
        ("Output", f"{now['generation_tokens_per_s']:,.0f} tokens/s", "generation_tokens_per_s"),
        ("Input", f"{now['prompt_tokens_per_s']:,.0f} tokens/s", "prompt_tokens_per_s"),
        ("First token", _duration(now["ttft_p50_s"]), "ttft_p50_s"),
        ("Token gap", _duration(now["inter_token_p50_s"]), "inter_token_p50_s"),
    ]:
        yield Text.assemble(f"{label:<12}{figure:>18}  ", (_sparkline([each[key] or 0 for each in seconds]), "cyan"))

    slots = {each["id"]: each for each in status["slots"]}
    yield _table(
        ["Worker", "Role", "State", "Host", "Run/wait", "Pool", "Host tier"],
        (
            [
                *(
                    worker["id"],
                    worker["role"],
                    Text(plain(worker["state"]), STATE_STYLES.get(worker["state"], "yellow")),
                ),
                *(worker["host"] or "", f"{worker['running']}/{worker['waiting']}"),
                *(_tier(slots.get(worker["id"], {}).get(tier)) for tier in ("device", "host")),
            ]
            for worker in status["workers"]
        ),
        "Tiers show the share of blocks that is active + cached.",
    )
    for worker in status["workers"]:
        for label, key in (("", "problem"), ("last exit: ", "last_exit")):
            if worker[key]:
                yield Text(plain(f"{worker['id']}: {label}{worker[key]}"), "yellow")
    if pairs := status["pairs"]:
        rows = (
            [
                each["from"],
                each["to"],
                each["transport"],
                decimal(each["bytes"]),
                f"{decimal(each['bytes_per_s'] or 0)}/s",
            ]
            for each in pairs
        )
        yield _table(["From", "To", "Transport", "Moved", "Bandwidth"], rows)
    if requests := status["requests"]:
        longest_s = max(sum(entry["stages_s"].values()) for entry in requests)
        legend = "  ".join(f"{mark} {stage.replace('_', '-')}" for stage, mark in STAGES.items())
        yield _table(["Request", "In/out", "Time", "Stages"], (_request(each, longest_s) for each in requests), legend)


def _request(entry: Json, longest_s: float) -> list[str | Text]:
    stages_s = entry["stages_s"]
    waterfall = "".join(
        STAGES.get(name, "?") * round(WATERFALL_CELLS * each / longest_s) for name, each in stages_s.items()
    )
    tokens = f"{entry['prompt_tokens']:,}/{entry['completion_tokens']:,}"
    took = _duration(sum(stages_s.values())) if entry["outcome"] == "success" else Text(plain(entry["outcome"]), "red")
    return [entry["id"], tokens, took, waterfall[:WATERFALL_CELLS]]


def _table(columns: list[str], rows: Iterable[list[str | Text]], caption: str | None = None) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, caption=caption, caption_justify="left")
    for place, column in enumerate(columns):
        table.add_column(column, no_wrap=place == 0, overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) if isinstance(cell, str) else cell for cell in row))
    return table


def _tier(blocks: dict[str, int] | None) -> str:
    if not blocks or not (size := sum(blocks.values())):
        return "-"
    return f"{blocks['active_blocks'] / size:.0%} + {blocks['cached_blocks'] / size:.0%}"


def _sparkline(values: list[float]) -> str:
    top = max(values, default=0) or 1
    return "".join(BARS[max(bool(value), round(value / top * (len(BARS) - 1)))] for value in values)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"
