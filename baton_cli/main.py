"""The command line. Each command imports what it needs when it runs, so that the light ones start at once."""

import io
import os
import sys
from enum import StrEnum
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from baton import __version__
from baton.errors import BatonError, ConfigError
from baton_cli import measuring
from baton_cli.options import DEFAULT_URL, ConfigFile, ModelName, read
from baton_cli.terminal import say

CHANGING = "Changing a running cluster"

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Host = Annotated[str | None, typer.Option(help="The address to listen on.", show_default="the config's hostname")]
Port = Annotated[int | None, typer.Option(help="The HTTP port.", show_default="the config's port")]


class Role(StrEnum):
    context = "context"
    generation = "generation"


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Disaggregated LLM serving whose answers survive preemption and worker death."""
    if version:
        print(__version__)
        raise typer.Exit


@app.command()
def serve(
    model: Annotated[str | None, typer.Argument(help="A hub name or a folder.", show_default=False)] = None,
    config: ConfigFile = None,
    host: Host = None,
    port: Port = None,
    address: Annotated[
        str | None, typer.Option(help="A running Ray cluster: auto, or its host:port.", show_default="an embedded Ray")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Leave it serving there, until `baton stop`.")] = False,
) -> None:
    """Start a cluster, on this machine or on a running Ray cluster."""
    settings = read(config, model=model, hostname=host, port=port)
    from baton_cli.on_ray import launcher

    launcher.serve(settings, address, detach=detach)


@app.command()
def stop(address: Annotated[str, typer.Option(help="The Ray cluster: auto, or its host:port.")] = "auto") -> None:
    """End what `baton serve --address` started, once the requests in flight have finished."""
    from baton_cli.on_ray import launcher

    launcher.stop(address)


@app.command(hidden=True)
def await_nodes(cluster_file: Path) -> None:
    """Wait until every machine of a `ray up` file has joined, or name the one that has not."""
    from baton_cli.on_ray import nodes

    nodes.await_nodes(cluster_file)


@app.command()
def worker(
    role: Role,
    config: ConfigFile,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The gRPC port.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "localhost",
) -> None:
    """Run one worker, without Ray."""
    settings = read(config)
    from baton_cli.hosting import serve_worker

    serve_worker(settings, "context" if role is Role.context else "generation", host, port)


@app.command()
def orchestrator(config: ConfigFile, host: Host = None, port: Port = None) -> None:
    """Run the orchestrator, without Ray, over the workers in the config's urls."""
    settings = read(config, hostname=host, port=port)
    from baton_cli.hosting import serve_orchestrator

    serve_orchestrator(settings)


@app.command()
def check(file: Path) -> None:
    """Print a config as Baton understands it, or say what is wrong with it."""
    print(dumps(read(file).model_dump(mode="json"), indent=2))


@app.command()
def chat(
    url: str = DEFAULT_URL,
    model: ModelName = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[float | None, typer.Option(show_default="the model's")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
) -> None:
    """Talk to a running cluster. Ctrl-C stops an answer, and Ctrl-D leaves."""
    from baton_cli.chat import converse

    converse(url, model, system, {"temperature": temperature, "max_tokens": max_tokens})


@app.command()
def explain(
    request_id: Annotated[
        str, typer.Argument(metavar="ID", help="A response's id, or the X-Request-Id that was sent.")
    ],
    url: str = DEFAULT_URL,
) -> None:
    """Say where a recent request's time went, and why no more of its prompt was reused."""
    from baton_cli.explain import explain_request

    explain_request(url, request_id)


@app.command()
def status(
    url: str = DEFAULT_URL, watch: Annotated[bool, typer.Option("--watch", help="Redraw it every second.")] = False
) -> None:
    """Show a running cluster's workers, speed, cache and recent requests. Exits 1 if it is not healthy."""
    from baton_cli.status import show_status

    raise typer.Exit(0 if show_status(url, watch=watch) else 1)


@app.command(rich_help_panel=CHANGING)
def scale(role: Role, count: Annotated[int, typer.Argument(metavar="N", min=0)], url: str = DEFAULT_URL) -> None:
    """Start or drain workers until a role has N."""
    _change(url, "scale", f"Scaling {role} to {count}", role=role, count=count)


@app.command(rich_help_panel=CHANGING)
def drain(worker: str, url: str = DEFAULT_URL) -> None:
    """Take a worker out. Its streams go on elsewhere."""
    _change(url, "drain", f"Draining {worker}", worker=worker)


@app.command(rich_help_panel=CHANGING)
def switch(worker: str, role: Role, url: str = DEFAULT_URL) -> None:
    """Give a worker the other role. It keeps its weights and its cache."""
    _change(url, "switch", f"Switching {worker} to {role}", worker=worker, role=role)


@app.command(rich_help_panel=CHANGING)
def restart(
    workers: Annotated[list[str] | None, typer.Argument(show_default="all")] = None, url: str = DEFAULT_URL
) -> None:
    """Replace workers with new processes, one at a time."""
    _change(url, "restart", "Restarting in turn", workers=workers)


@app.command(rich_help_panel=CHANGING)
def rollout(
    model: Annotated[str | None, typer.Argument(help="A hub name or a folder.", show_default="the same")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    back: Annotated[bool, typer.Option("--back", help="Return to the weights before the last rollout.")] = False,
    url: str = DEFAULT_URL,
) -> None:
    """Move to other weights, one worker at a time. No answer mixes the two."""
    if model and Path(model).is_dir():
        model = str(Path(model).absolute())
    _change(url, "rollout", "Rolling out, worker by worker", model=model, revision=revision, back=back)


app.command()(measuring.bench)
app.command()(measuring.plan)


def _change(url: str, name: str, doing: str, **order: object) -> None:
    from baton_cli.server import change

    change(url, name, doing, **order)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Or it remarks on every connection that closes.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model writes what it likes, whatever the locale.
    try:
        app(prog_name="baton")
    except BatonError as error:
        say(f"error: {error}", "red")
        sys.exit(2 if isinstance(error, ConfigError) else 1)
