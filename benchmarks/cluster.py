"""Start-up, idling, the hand-off, a worker's death and history stripping, through `baton serve` and HTTP."""

import contextlib
import itertools
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from baton_cli.bench.prose import Prose
from tests.cluster import Api, wait_until
from tests.models import SMOL
from tests.test_baton_cli.launch import Launched
from tests.test_baton_cli.launch import serving as serving_in

prose, chance = Prose(None, SMOL), random.Random(0)


@contextlib.contextmanager
def serving(settings: str = "", model: str = SMOL) -> Iterator[Launched]:
    lines = f"model: {model}\n{settings}"
    with tempfile.TemporaryDirectory() as folder, serving_in(Path(folder), lines) as launch:
        yield launch


def token_times_s(api: Api, prompt: str, max_tokens: int) -> Iterator[float]:
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    for event in api.events("/v1/completions", body):
        yield from (time.perf_counter() for choice in event["choices"] for _ in choice["token_ids"])


def gaps_ms(times_s: list[float]) -> list[float]:
    return [(later - earlier) * 1e3 for earlier, later in itertools.pairwise(times_s)]


def start_idle_and_hand_off() -> None:
    started_s = time.perf_counter()
    with serving("speculative_config: {max_draft_len: 0}") as launch:  # So that each gap is one step.
        api = launch.api()
        print(f"healthy after {time.perf_counter() - started_s:.1f} s")
        processes = launch.processes()
        before_s = sum(sum(each.cpu_times()[:2]) for each in processes)
        time.sleep(10)
        print(f"idling takes {(sum(sum(each.cpu_times()[:2]) for each in processes) - before_s) / 10:.2f} core")
        runs = [gaps_ms(list(token_times_s(api, prose.passage(130, chance), 32))) for _ in range(11)]
        first, usual = statistics.median(gaps[0] for gaps in runs), statistics.median(itertools.chain(*runs))
        print(f"from token 1 to token 2: {first:.1f} ms; the median gap: {usual:.1f} ms")


def death() -> None:
    """The context worker still holds the prompt, so the answer so far is what must be computed again."""
    with serving("generation_servers: {num_instances: 2}") as launch:
        api, pauses_ms, recomputations_ms = launch.api(), [], []
        for _ in range(3):
            wait_until(lambda: all(worker["state"] == "ready" for worker in api.workers().values()))
            stream = token_times_s(api, prose.passage(130, chance), 200)
            times_s = list(itertools.islice(stream, 128))
            (victim,) = (each["id"] for each in api.ok("/slots")["workers"] if each["device"]["active_blocks"])
            os.kill(api.workers()[victim]["pid"], signal.SIGKILL)
            pauses_ms.append(max(gaps_ms([*times_s, *stream])))
            wait_until(lambda: all(worker["state"] == "ready" for worker in api.workers().values()))
            sent_s = time.perf_counter()
            recomputations_ms.append((next(token_times_s(api, prose.passage(128, chance), 1)) - sent_s) * 1e3)
        print(f"a kill pauses a stream for at most {max(pauses_ms):.0f} ms")
        print(f"a prefill of as many tokens takes {statistics.median(recomputations_ms):.0f} ms")


def stripping() -> None:
    """Forty cached turns and a new one."""
    history = [{"role": ("user", "assistant")[index % 2], "content": prose.passage(40, chance)} for index in range(80)]
    for strip in (False, True):
        with serving(f"gen_strip_message_history: {strip}") as launch:
            api, times_ms = launch.api(), []
            for _ in range(22):
                messages = [*history, {"role": "user", "content": prose.passage(20, chance)}]
                sent_s = time.perf_counter()
                events = api.events("/v1/chat/completions", {"messages": messages, "max_tokens": 2, "ignore_eos": True})
                times_ms.append([(time.perf_counter() - sent_s) * 1e3 for _ in events][0])  # noqa: RUF015
            size = api.metric("baton_gen_request_bytes_total") / len(times_ms)
            print(f"stripping {strip}: TTFT {statistics.median(times_ms[1:]):.1f} ms, {size:,.0f} bytes a request")


if __name__ == "__main__":
    start_idle_and_hand_off()
    death()
    stripping()
