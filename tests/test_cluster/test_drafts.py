import pytest

from baton import worker_pb2 as pb
from baton.errors import ConfigError
from baton.record import Record
from baton_cli.hosting import start_worker
from tests import models
from tests.cluster import Cluster, at_once, make_config, prompt_of
from worker_engine import runner
from worker_engine.batch import Chunk, Sample
from worker_engine.chunking import Limits
from worker_engine.drafts.speculation import Speculation
from worker_engine.drafts.text import NgramDrafter
from worker_engine.job import Job

CYCLE = {"response_format": {"type": "regex", "regex": "(abc[de]){9}ab"}, "max_tokens": 60}
FEW = {"logit_bias": dict.fromkeys([70, 71], 20), "max_tokens": 100}


@pytest.fixture(scope="module")
def undrafted(tiny):
    with Cluster(tiny, generation={"speculative_config": {"max_draft_len": 0}}) as cluster:
        yield cluster


@pytest.mark.parametrize(
    "fields",
    [
        FEW,
        FEW | {"temperature": 0.5, "seed": 3, "frequency_penalty": 0.1, "repetition_penalty": 1.1},
        FEW | {"logprobs": 3, "echo": True, "max_tokens": 37},
        CYCLE | {"temperature": 2, "seed": 1, "logprobs": 1},
        CYCLE | {"stop": "eabcd"},
        CYCLE | {"ignore_eos": True},
        {
            "logit_bias": {70: 50, models.EOS: 100},
            "min_tokens": 30,
            "max_tokens": 60,
            "prompt": [70] * 4 + [models.EOS, 70, 9],
        },
    ],
)
@pytest.mark.parametrize("retried", [False, True])
def test_drafts_save_steps_and_change_no_answer(cluster, undrafted, monkeypatch, fields, retried):
    request, accepted = {"prompt": "abcdabc"} | fields, []
    expected = undrafted.complete(**request)["choices"]

    def sample(logits, chunks, draw, sample=runner.sample):
        if retried:  # As when another request's failure makes the step run again.
            sample(logits.clone(), chunks, draw)
        samples = sample(logits, chunks, draw)
        accepted.extend(len(each.tokens) - 1 for each in samples)
        return samples

    monkeypatch.setattr(runner, "sample", sample)
    assert cluster.complete(**request)["choices"] == expected
    assert max(accepted) > 0


def count_steps(cluster, monkeypatch):
    steps, runner = [], cluster.hosted["generation-0"].engine.runner
    monkeypatch.setattr(runner, "run", lambda chunks, run=runner.run: steps.append(chunks) or run(chunks))
    return steps


def test_text_that_a_grammar_forces_is_drafted_even_in_a_full_step(cluster, undrafted, monkeypatch):
    def ask(api, seed):
        form = {"type": "regex", "regex": "The quick [a-z] fox jumps over a lazy [a-z]\\."}
        return api.complete(prompt_of(9, seed), response_format=form, max_tokens=60, logprobs=1)["choices"]

    steps = count_steps(cluster, monkeypatch)
    assert at_once(lambda seed: ask(cluster, seed), range(12)) == [ask(undrafted, seed) for seed in range(12)]
    assert sum(map(len, steps)) < 12 * 14


@pytest.mark.slow
@pytest.mark.parametrize("is_alike", [True, False])
def test_a_draft_model_saves_steps_or_backs_off_and_changes_no_answer(tiny, undrafted, tmp_path, monkeypatch, is_alike):
    models.build(tmp_path, seed=0 if is_alike else 1)
    drafting = {"speculative_config": {"decoding_type": "DraftTarget", "speculative_model": str(tmp_path)}}
    with Cluster(tiny, generation=drafting | {"kv_cache_config": {"max_tokens": 512}}) as cluster:
        steps = count_steps(cluster, monkeypatch)
        requests = [
            {"prompt": prompt_of(150, seed), "max_tokens": 200, "temperature": seed % 2, "seed": 5} for seed in range(4)
        ]
        expected = [undrafted.tokens(**each) for each in requests]
        assert [cluster.tokens(**each) for each in requests] == expected
        drafted = sum(bool(chunk.drafted) for chunks in steps for chunk in chunks)
        assert len(steps) < 400 if is_alike else drafted < 200
        cluster.gather_before_decoding(4)
        assert at_once(lambda each: cluster.tokens(**each), requests) == expected
        assert cluster.metric("baton_preemptions_total")


def test_a_draft_model_with_another_tokenizer_is_refused(tiny, tmp_path):
    models.build(tmp_path, tokenizer=models.character_tokenizer())
    drafting = {"speculative_config": {"decoding_type": "DraftTarget", "speculative_model": str(tmp_path)}}
    with pytest.raises(ConfigError, match="another tokenizer"):
        start_worker(make_config(tiny, generation=drafting), "generation", "127.0.0.1", 0, "token")


def test_a_drafter_continues_a_repeat_and_backs_off_when_it_misses():
    job, speculation = Job(Record([1, 2, 3, 4, 9, 1, 2], pb.Sampling(max_tokens=99)), 16), Speculation([NgramDrafter])

    def draft(accepted):
        chunks = speculation.extend([Chunk(job, [2], 6, [[0]], 1)], Limits(8, 99, 99, max_draft_len=4, free_tokens=6))
        speculation.learn(chunks, [Sample((0,) * (1 + accepted))])
        return chunks[0].tokens[1:]

    assert draft(2) == [3, 4, 9]
    assert 5 < sum(bool(draft(0)) for _ in range(200)) < 20
