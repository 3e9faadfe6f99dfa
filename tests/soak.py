"""`make soak`: ten minutes of mixed load on a tiny model, which serves many requests, while memory is watched.

The pools and the orchestrator's bounded tables are filled first. After that no process may grow by more than a little.
"""

import functools
import itertools
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from orchestrator.request_log import REMEMBERED_ENTRIES
from tests import models
from tests.cluster import prompt_of, sent
from tests.test_baton_cli.launch import serving
from tests.test_cluster.test_survival import mixed_request, transcript

MINUTES = 10
USERS = 8
ALLOWED_GROWTH_MIB = 10


def ask(api, index):
    """Mostly prompts that were never seen, among sampling, grammars, clients that leave, refusals and scrapes."""
    match random.Random(index).randrange(20):
        case 0 | 1:
            transcript(api, mixed_request(index))
        case 2:
            with sent(api, {"prompt": prompt_of(50, index), "max_tokens": 1000, "stream": True}) as connection:
                connection.recv(1)
        case 3:
            assert api.call("/v1/completions", {"prompt": []})[0] == 400
            assert api.ok("/status") and api.open("/metrics").read()
        case _:
            assert len(api.tokens(prompt_of(400, index), max_tokens=4)) == 4


def fill(api, index):
    """Overfills the request log and the memo of prompts. Hindsight gets twice its blocks, as its dicts then resize."""
    if index % 5:
        api.tokens(prompt_of(704, f"filler {index}"), max_tokens=1)
    else:
        messages = [{"role": "user", "content": f"{index:060}"}] * 20  # Truncating renders them, and computes nothing.
        api.ok("/_control/kv_cache/truncate", {"messages": messages, "messages_to_retain": []})
        ask(api, index)


def memory_mib(launch, api):
    """Resident, by process."""
    info = api.ok("/cluster_info")
    named = {each["pid"]: each["id"] for each in info["workers"] + info["orchestrators"]}
    sizes = dict.fromkeys([*named.values(), "Ray and the rest"], 0.0)
    for process in launch.processes():
        sizes[named.get(process.pid, "Ray and the rest")] += process.memory_info().rss / 2**20
    return sizes


def soak(folder):
    models.build(folder)
    settings = f"model: {folder}\nkv_cache_config: {{max_tokens: 16384, host_cache_size: 16MiB}}"
    with serving(folder, settings) as launch, ThreadPoolExecutor(USERS) as pool:
        api, turns = launch.api(), itertools.count()

        list(pool.map(functools.partial(fill, api), itertools.islice(turns, REMEMBERED_ENTRIES * 6 // 5)))
        began_s, samples = time.monotonic(), []

        def user(until_s):
            while time.monotonic() < until_s:
                ask(api, next(turns))

        for minute in range(MINUTES + 1):
            list(pool.map(user, [began_s + 60 * minute] * USERS))
            samples.append(memory_mib(launch, api))
            sizes = ", ".join(f"{name} {size:.0f}" for name, size in samples[-1].items())
            print(f"minute {minute}: {api.metric('baton_requests_total'):,.0f} requests; MiB: {sizes}", flush=True)
        api.wait_until_idle()
        assert api.metric("baton_requests_total", outcome="error") == api.metric("baton_worker_restarts_total") == 0
    return {name: size - samples[0][name] for name, size in samples[-1].items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        growth = soak(Path(scratch))
    print("growth, MiB:", ", ".join(f"{name} {size:+.1f}" for name, size in growth.items()))
    sys.exit(max(growth.values()) > ALLOWED_GROWTH_MIB)
