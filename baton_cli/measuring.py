"""The commands that measure and size: `baton bench` and `baton plan`."""

import secrets
from pathlib import Path
from typing import Annotated

import typer

from baton.errors import BatonError
from baton_cli.options import DEFAULT_URL, ConfigFile, ModelName, read

ARRIVALS = "Arrivals that do not wait for answers"


def _arrivals(text: str, least: float | None = None) -> typer.models.OptionInfo:
    return typer.Option(help=text, min=least, rich_help_panel=ARRIVALS)


Trace = Annotated[Path | None, _arrivals("A Mooncake (JSON lines) or Azure (CSV) trace.")]
Rate = Annotated[float | None, _arrivals("Requests a second: at random, or a trace's sped up to it.", 1e-3)]
Requests = Annotated[int, _arrivals("How many, at most.", 1)]
InputTokens = Annotated[int, _arrivals("Of each prompt, without a trace.", 1)]
OutputTokens = Annotated[int, _arrivals("Of each answer, without a trace.", 1)]
Shrink = Annotated[int, _arrivals("Divides a trace's lengths.", 1)]
Ttft = Annotated[float, _arrivals("The target for time to first token, in seconds.", 0)]
Gap = Annotated[float, _arrivals("The target for a request's mean time between tokens, in seconds.", 0)]
JsonPath = Annotated[Path | None, typer.Option("--json", help="Also write the results here; - is standard output.")]
Plot = Annotated[Path | None, typer.Option(help="Also draw them here, as PNG, SVG or PDF.")]


def bench(
    url: Annotated[
        list[str] | None,
        typer.Option(help="A server. Repeat it to compare the first with others.", show_default=DEFAULT_URL),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            "--workload",
            "-w",
            help="solo, batch, long, mixed, agents or guided; for the front end, streams, history or crowd.",
            show_default="the first six",
        ),
    ] = None,
    model: ModelName = None,
    tokenizer: Annotated[str | None, typer.Option(help="The model whose tokenizer sizes the prompts.")] = None,
    text: Annotated[
        Path | None, typer.Option(help="Prose to cut prompts from.", show_default="Python's manual")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Repeats a run's prompts, which a server may have cached.")] = None,
    json: JsonPath = None,
    plot: Plot = None,
    trace: Trace = None,
    rate: Rate = None,
    requests: Requests = 200,
    input_tokens: InputTokens = 1000,
    output_tokens: OutputTokens = 200,
    shrink: Shrink = 1,
    ttft: Ttft = 1.0,
    gap: Gap = 0.05,
) -> None:
    """Measure any OpenAI server."""
    from baton_cli.bench.arrivals import Demand, Targets
    from baton_cli.bench.replay import run_replay
    from baton_cli.bench.report import Outputs
    from baton_cli.bench.run import Subject, run_benchmark

    subject = Subject(url or [DEFAULT_URL], model, tokenizer, text, secrets.randbits(32) if seed is None else seed)
    (outputs := Outputs(json, plot)).check()
    if not (trace or rate):
        run_benchmark(subject, workload, outputs)
    elif workload:
        raise BatonError("--workload cannot go with --trace or --rate, which make a workload of their own")
    else:
        run_replay(
            subject, Demand(trace, rate, requests, input_tokens, output_tokens, shrink), Targets(ttft, gap), outputs
        )


def plan(
    model: Annotated[str | None, typer.Argument(help="A hub name or a folder.", show_default=False)] = None,
    config: ConfigFile = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, help="How many to split.", show_default="the config's workers")
    ] = None,
    fit: Annotated[str | None, typer.Option(help="The URL of an idle cluster to take the timing from.")] = None,
    seed: Annotated[int, typer.Option(help="For random arrivals.")] = 0,
    json: JsonPath = None,
    plot: Plot = None,
    trace: Trace = None,
    rate: Rate = None,
    requests: Requests = 1000,
    input_tokens: InputTokens = 1000,
    output_tokens: OutputTokens = 200,
    shrink: Shrink = 1,
    ttft: Ttft = 1.0,
    gap: Gap = 0.05,
) -> None:
    """Find by simulation how many workers of each role a demand needs, and whether to disaggregate at all."""
    from baton_cli.bench.arrivals import Demand, Targets
    from baton_cli.bench.report import Outputs
    from baton_cli.plan.run import run_plan

    if not (trace or rate):
        raise BatonError("name the demand to plan for, with --trace or --rate")
    (outputs := Outputs(json, plot)).check()
    demand = Demand(trace, rate, requests, input_tokens, output_tokens, shrink)
    run_plan(read(config, model=model), gpus, fit, demand, Targets(ttft, gap), outputs, seed)
