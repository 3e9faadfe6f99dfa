"""`baton chat`: a conversation in the terminal."""

import asyncio
import contextlib
import sys
import time

from baton.errors import BatonError
from baton_cli.server import Json, Server, connect, text_of
from baton_cli.terminal import console, plain, say


def converse(url: str, model: str | None, system: str | None, settings: Json) -> None:
    messages = [{"role": "system", "content": system}] if system else []
    interactive = sys.stdin.isatty()
    with asyncio.Runner() as runner:
        stack = contextlib.AsyncExitStack()
        server = runner.run(stack.enter_async_context(connect(url, model)))
        if interactive:
            import readline  # noqa: F401  (Gives `input` editing and history.)

            say(f"Talking to {server.model}. Ctrl-C stops an answer, and Ctrl-D leaves.", "dim")
        try:
            while True:
                if not (line := input("> " if interactive else "").strip()):
                    continue
                turn, pieces = {"role": "user", "content": line}, list[str]()
                try:
                    runner.run(_answer(server, settings | {"messages": [*messages, turn]}, pieces))
                except KeyboardInterrupt:
                    print()
                except BatonError as error:
                    if not interactive:
                        raise
                    say(f"error: {error}", "red")
                    continue
                messages += [turn, {"role": "assistant", "content": "".join(pieces)}]
        except (EOFError, KeyboardInterrupt):
            pass
        finally:
            runner.run(stack.aclose())


async def _answer(server: Server, request: Json, pieces: list[str]) -> None:
    """Prints the answer as it comes, and gathers it in `pieces`."""
    sent_s, first_s, usage = time.perf_counter(), 0.0, None
    async for chunk in server.stream_chat({name: value for name, value in request.items() if value is not None}):
        first_s = first_s or time.perf_counter()
        usage = chunk.get("usage") or usage
        console.print(plain(text_of(chunk, "reasoning_content")), style="dim", end="")
        pieces.append(text_of(chunk))
        print(plain(pieces[-1]), end="", flush=True)
    print()
    if usage:
        rate = (usage["completion_tokens"] - 1) / (time.perf_counter() - first_s)
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        speed = f"{first_s - sent_s:.2f} s to the first token, {rate:.0f} tokens/s"
        say(f"{speed}, {cached} of {usage['prompt_tokens']} prompt tokens cached", "dim")
