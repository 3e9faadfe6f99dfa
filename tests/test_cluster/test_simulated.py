"""The simulated device: a real cluster around a clock."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from baton.config.schema import Config
from tests.cluster import Cluster, at_once, held, prompt_of, wait_until
from tests.test_orchestrator.test_guided import SCHEMA, as_schema
from tests.test_worker_engine.test_spec import NAMES, config_of
from worker_engine.batch import Chunk
from worker_engine.models.families import read_spec
from worker_engine.timing import OVERHEAD_S, Timing


@pytest.fixture(scope="module")
def simulated(tiny):
    pool = {"kv_cache_config": {"max_tokens": 1024}}
    with Cluster(tiny, device="simulated", simulation={"speedup": 0}, both=pool) as cluster:
        yield cluster


def test_it_says_what_it_is_and_caches_transfers_and_preempts_for_real(simulated):
    assert simulated.ok("/v1/models")["data"][0]["simulated"] is True
    prompts = [prompt_of(33, seed) for seed in range(8)]
    alone = [simulated.tokens(prompt, max_tokens=200) for prompt in prompts]
    assert simulated.metric("baton_kv_transfer_bytes_total") == 8 * 3 * (2 * 2 * 2 * 12 * 16 * 2)
    assert simulated.metric("baton_prefill_tokens_total") == 8 * 33
    engine = simulated.hosted["generation-0"].engine
    with held(engine.runner, "run"):
        together = ThreadPoolExecutor(1).submit(
            at_once, lambda prompt: simulated.tokens(prompt, max_tokens=200), prompts
        )
        wait_until(lambda: (load := engine._scheduler.load()).waiting + load.running == 8)
    assert together.result() == alone
    assert simulated.metric("baton_preemptions_total") and len(set(map(str, alone))) == 8


def test_its_answers_end_and_keep_to_a_grammar(simulated):
    assert simulated.chat("Hi", max_tokens=900)["choices"][0]["finish_reason"] == "stop"
    (choice,) = simulated.chat("Hi", response_format=as_schema(SCHEMA), logprobs=True, max_tokens=900)["choices"]
    jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)


def test_the_timing_of_an_8b_model_is_the_h100s_roofline():
    spec = read_spec(config_of("Qwen3", **dict(zip(NAMES, (151936, 4096, 12288, 36, 32, 8), strict=True))))
    timing = Timing.of(spec, Config(), Config().generation_servers)
    decode, prefill = (Chunk(None, [0] * count, 0, [], 1) for count in (1, 8192))
    assert timing.step_s([decode]) - OVERHEAD_S == pytest.approx(2 * 8.19e9 / 3e12, rel=0.01)
    assert timing.step_s([prefill]) == pytest.approx((2 * 8.19e9 * 8192 + 2 * 36 * 4096 * 8192**2) / 798e12, rel=0.01)
