"""Each feature through HTTP, at one size and at ten times that, so that a cost that grows too fast shows.

The arguments pick among text, larger, pictures and speech. Drafts are off, except where they are what is measured.
"""

import functools
import random
import sys
import time
from collections.abc import Callable
from typing import Any

from baton_cli.bench.prose import Prose
from benchmarks.cluster import serving
from tests.cluster import Api
from tests.media import encode, noise, part_of, picture, transcribe
from tests.models import SMOL, SMOL_VLM, WHISPER

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
NO_DRAFTS = "speculative_config: {max_draft_len: 0}\n"

Json = dict[str, Any]
Prepare = Callable[[int], Callable[[], object]]
"""Gives the request of some size, ready to be timed."""

passage = functools.partial(Prose(None, SMOL).passage, chance=random.Random())


def compare(name: str, size: int, prepare: Prepare) -> None:
    times_s = []
    for each in (size, 10 * size):
        send = prepare(each)
        started_s = time.perf_counter()
        send()
        times_s.append(time.perf_counter() - started_s)
    print(
        f"| {name} | {size:,} | {times_s[0]:.2f} s | {times_s[1]:.2f} s | {times_s[1] / times_s[0]:.1f} |", flush=True
    )


def completing(api: Api, tokens_in: int = 20, **fields: object) -> Callable[[], object]:
    return functools.partial(api.complete, passage(tokens_in), **{"max_tokens": 32, "ignore_eos": True} | fields)


def schema_of(fields: int) -> Json:
    properties = {f"field_{index}": {"type": "string", "maxLength": 5 + index} for index in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def tools_of(count: int) -> list[Json]:
    functions = ({"name": f"tool_{index}", "parameters": schema_of(1)} for index in range(count))
    return [{"type": "function", "function": function} for function in functions]


def text() -> None:
    with serving(NO_DRAFTS + "kv_cache_config: {max_tokens: 8192, host_cache_size: 1GiB}") as launch:
        complete = functools.partial(completing, api := launch.api())
        complete(response_format={"type": "json_object"})()
        for name, fields in {
            "Tokens out, greedy": {},
            "With `top_p`": {"temperature": 1, "top_p": 0.9},
            "With 20 `logprobs`": {"logprobs": 20},
            "With three penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1},
            "With 1,000 biases": {"logit_bias": dict.fromkeys(range(100, 1100), 1)},
            "With 32 stop strings": {"stop": [f"the end {index}" for index in range(32)]},
        }.items():
            compare(name, 50, lambda size, fields=fields: complete(max_tokens=size, **fields))
        compare("`n`, of 32 tokens", 3, lambda size: complete(n=size, temperature=1))
        compare("Beams, of 32 tokens", 3, lambda size: complete(use_beam_search=True, best_of=size))
        compare(
            "Fields of a schema, 32 tokens out",
            100,
            lambda size: complete(response_format={"type": "json_schema", "schema": schema_of(size)}),
        )
        compare(
            "Tools, which are in the prompt",
            4,
            lambda size: lambda: api.chat("Go on.", tools=tools_of(size), tool_choice="required", max_tokens=8),
        )
        compare("Tokens in, 1 out", 200, lambda size: complete(size, max_tokens=1))
        compare(
            "The same with `echo` and `logprobs`", 200, lambda size: complete(size, max_tokens=1, echo=True, logprobs=5)
        )
        evicted = {size: complete(size, max_tokens=1) for size in (200, 2000)}
        for send in evicted.values():
            send()
        compare("Tokens in, up to the model's limit", 800, lambda size: complete(size, max_tokens=1))
        api.wait_until_idle()
        compare("Tokens restored from the host tier", 200, evicted.__getitem__)
        assert api.metric("baton_cached_tokens_total", source="host") > 2000


def larger() -> None:
    prompts = [passage(100) for _ in range(4)]
    for name, settings in {
        "no drafts": NO_DRAFTS,
        "n-gram drafts": "",
        "a draft model": f"speculative_config: {{decoding_type: DraftTarget, speculative_model: {SMOL}}}",
    }.items():
        started_s = time.perf_counter()
        with serving(settings, LARGER) as launch:
            api, ready_s = launch.api(), time.perf_counter()
            for prompt in prompts:
                api.chat(prompt, max_tokens=128, ignore_eos=True)
            rate = len(prompts) * 128 / (time.perf_counter() - ready_s)
            print(f"SmolLM2-360M with {name}: healthy in {ready_s - started_s:.0f} s, {rate:.1f} tokens/s", flush=True)


def pictures() -> None:
    def showing(api: Api, content: list[Json]) -> Callable[[], object]:
        return functools.partial(api.chat, [{"role": "user", "content": content}], max_tokens=1)

    with serving(NO_DRAFTS, SMOL_VLM) as launch:
        api = launch.api()
        compare("A picture's width, at 4:1", 400, lambda size: showing(api, [part_of(picture(size, size // 4))]))


def speech() -> None:
    with serving(NO_DRAFTS, WHISPER) as launch:
        send = functools.partial(transcribe, launch.api(), language="en", temperature=0, max_tokens=32)
        compare("Seconds of sound, as MP3", 60, lambda size: functools.partial(send, encode(noise(size, size), "mp3")))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (text, pictures, speech, larger)}
    print("| What grows | Size | Time | At ten times the size | Ratio |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or parts:
        parts[name]()
