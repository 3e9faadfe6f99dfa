"""Results as a table, as JSON and as a plot."""

import importlib.util
import json
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Column, Table

from baton.errors import BatonError
from baton_cli.server import Json
from baton_cli.terminal import console

PLOT_FORMATS = ".png", ".svg", ".pdf"


class Bars(NamedTuple):
    title: str
    values: dict[str, float]


class Outputs(NamedTuple):
    json_path: Path | None
    plot_path: Path | None

    def check(self) -> None:
        """Before the work, so that none is lost."""
        for path in filter(None, self):
            if not path.parent.is_dir():
                raise BatonError(f"cannot write {path}: its folder does not exist")
        if self.plot_path and self.plot_path.suffix.lower() not in PLOT_FORMATS:
            raise BatonError(
                f"cannot write {self.plot_path}: a plot's name must end in one of {', '.join(PLOT_FORMATS)}"
            )
        if self.plot_path and not importlib.util.find_spec("matplotlib"):
            raise BatonError("plots need matplotlib; install Baton's bench extra, as in `pip install '.[bench]'`")

    def write(self, report: Json, table: Table, panels: list[Bars]) -> None:
        to_stdout, text = self.json_path == Path("-"), json.dumps(report, indent=2)
        (console if to_stdout else Console(markup=False)).print(table)
        if to_stdout:
            print(text)
        elif self.json_path:
            self.json_path.write_text(text + "\n")
        if self.plot_path:
            _plot(self.plot_path, panels)


def goodput_table(heading: str, summaries: dict[str, Json], title: str | None = None) -> Table:
    table = Table(
        Column(heading, overflow="fold"),
        "Goodput/s",
        "Good",
        "Failed",
        "TTFT p50",
        "p90",
        "Gap p50",
        "p90",
        "Reused",
        box=None,
        title=title,
    )
    for name, each in summaries.items():
        table.add_row(
            *(name, f"{each['goodput']:.3g}", f"{each['good_share']:.0%}", str(each["failed"])),
            *(f"{each[key]:.2f} s" for key in ("ttft_p50_s", "ttft_p90_s")),
            *(f"{each[key] * 1e3:.1f} ms" for key in ("gap_p50_s", "gap_p90_s")),
            f"{each['reused_share']:.0%}",
        )
    return table


def goodput_panels(summaries: dict[str, Json], remark: str = "") -> list[Bars]:
    titles = {"goodput": "Goodput, requests/s", "ttft_p90_s": "TTFT p90, s", "gap_p90_s": "Gap p90, s"}
    return [
        Bars(title + remark, {name: each[key] for name, each in summaries.items()}) for key, title in titles.items()
    ]


def _plot(path: Path, panels: list[Bars]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, sum(0.9 + 0.25 * len(each.values) for each in panels)), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        axes.bar_label(
            axes.barh([name.replace("$", r"\$") for name in values], list(values.values())), fmt="%.3g", padding=3
        )
        axes.set_title(title, loc="left")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
