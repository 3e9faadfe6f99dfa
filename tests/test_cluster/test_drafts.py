import pytest

from baton import worker_pb2 as pb
from baton.chain import Chain
from baton.record import Record
from tests import models
from tests.cluster import Cluster
from worker_engine import engine
from worker_engine.drafts import NgramDrafter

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

    def sample(logits, chunks, draw, sample=engine.sample):
        if retried:  # As when another request's failure makes the step run again.
            sample(logits.clone(), chunks, draw)
        samples = sample(logits, chunks, draw)
        accepted.extend(len(each.tokens) - 1 for each in samples)
        return samples

    monkeypatch.setattr(engine, "sample", sample)
    assert cluster.complete(**request)["choices"] == expected
    assert max(accepted) > 0


def test_the_drafter_continues_a_repeat_and_backs_off_when_it_misses():
    chain, drafter = Chain(Record([1, 2, 3, 4, 9, 1, 2], pb.Sampling()), 16), NgramDrafter()
    assert drafter.propose(chain, 4) == [3, 4]
    drafter.learn(accepted=2)
    assert drafter.propose(chain, 4) == [3, 4, 9, 1]
    proposals = 0
    for _ in range(200):
        if drafter.propose(chain, 4):
            proposals += 1
            drafter.learn(accepted=0)
    assert 5 < proposals < 20
