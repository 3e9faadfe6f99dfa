from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from baton import worker_pb2 as pb
from baton.record import Record, Sequence
from tests.test_worker_engine.forward import CPU, PLAIN, sizes_of
from worker_engine.batch import Chunk
from worker_engine.job import Job
from worker_engine.ops.cpu.draw import draw_token
from worker_engine.ops.interface import Draw
from worker_engine.ops.reference import ReferenceOps
from worker_engine.sampler import sample, uniform


def cpu_draw(logits, draws):
    return [draw_token(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]


both_draws = pytest.mark.parametrize(
    "draw", [cpu_draw, ReferenceOps(PLAIN, sizes_of(), CPU).draw], ids=["cpu", "torch"]
)


@both_draws
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 0, 1, 0), (0.5, 5, 1, 0), (1.5, 0, 0.8, 0), (1, 0, 1, 0.05), (0.9, 40, 0.9, 0.02), (1, 0, 1e-9, 0)],
)
def test_tokens_are_drawn_as_often_as_transformers_would(draw, temperature, top_k, top_p, min_p):
    logits, draws = 3 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0)), 4000
    expected = transformers.TopKLogitsWarper(top_k or 700)(None, logits / temperature)
    expected = transformers.MinPLogitsWarper(min_p)(None, transformers.TopPLogitsWarper(top_p)(None, expected)).softmax(
        1
    )[0]
    tokens = draw(
        logits.expand(draws, -1), [Draw(temperature, top_k, top_p, min_p, (i + 0.5) / draws) for i in range(draws)]
    )
    shares = torch.tensor(tokens).bincount(minlength=700) / draws
    assert (shares - expected).abs().max() <= 1.01 / draws
    assert not shares[expected == 0].any()


@both_draws
@given(
    st.lists(st.floats(width=32), min_size=1, max_size=20),
    st.builds(
        Draw,
        st.just(0) | st.floats(1e-5, 100),
        st.integers(0, 30),
        st.floats(0, 1),
        st.floats(0, 1),
        st.floats(0, 1, exclude_max=True),
    ),
)
def test_any_logits_give_a_token_and_never_a_ruled_out_one(draw, logits, how):
    (token,) = draw(torch.tensor([logits]), [how])
    assert token in range(len(logits))
    if any(value > -1e30 for value in logits):
        assert logits[token] > -np.inf


def test_the_random_stream_is_even_and_differs_by_seed_choice_and_position():
    points = [uniform(seed, choice, position) for seed in range(10) for choice in range(10) for position in range(100)]
    assert len(set(points)) == len(points)
    assert all(900 < count < 1100 for count in Counter(int(point * 10) for point in points).values())


def steered(logits, output, **sampling):
    job, seen = Job(Record([0, 1], pb.Sampling(**sampling), [Sequence(0, output)]), 16), []
    sample(
        torch.tensor([logits]),
        [Chunk(job, [0], job.known - 1, [], 1)],
        lambda rows, _: seen.extend(rows[0].tolist()) or [0],
    )
    return seen


def test_repetition_penalty_covers_the_prompt_and_the_others_only_the_answer():
    logits = [4.0, -4.0, 4.0, 4.0, 4.0]
    assert steered(logits, [2, 3, 3], repetition_penalty=2) == [2, -8, 2, 2, 4]
    assert steered(logits, [2, 3, 3], presence_penalty=1, frequency_penalty=0.5) == [4, -4, 2.5, 2, 4]
    assert steered(logits, [], logit_bias={1: 3}, min_tokens=1, stop_tokens=[4]) == [4, -1, 4, 4, -np.inf]
