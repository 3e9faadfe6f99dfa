"""Each CUDA op beside the reference, on the inputs that a model gives it; and graphs beside eager steps."""

from dataclasses import replace

import pytest
import torch

from tests.gpu import DEVICE, ON_GPU
from tests.test_worker_engine.forward import FP8, GPT_OSS, INT8, PLAIN, RAGGED, load, logits_of, sequences_of, sizes_of
from worker_engine.batch import Stretch
from worker_engine.ops.cuda import attention
from worker_engine.ops.cuda.graphs import Capturer, DecodeGraphs
from worker_engine.ops.cuda.ops import CudaOps
from worker_engine.ops.reference import ReferenceOps
from worker_engine.ops.step import Step

pytestmark = pytest.mark.gpu

HALF = torch.bfloat16 if ON_GPU else torch.float16  # The interpreter's bfloat16 products are wrong.
LARGE = replace(PLAIN, hidden_size=4096, mlp_size=12288, heads=32, kv_heads=8, head_dim=128, qk_norm=True)
OPS = "norm", "linear", "add_linear", "gated_linear", "add_experts", "store", "attend"
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""Of the result's largest value."""
on_gpu = pytest.mark.skipif(not ON_GPU, reason="the interpreter would take hours")


@pytest.fixture(autouse=True)
def _poisoned_outputs(monkeypatch):
    """Every new tensor starts as NaN, so a cell that a kernel leaves out shows."""
    for owner, name in ((torch, "empty_like"), (torch.Tensor, "new_empty")):

        def poisoned(*args, make=getattr(owner, name), **options):  # noqa: B008
            return made.fill_(torch.nan) if (made := make(*args, **options)).is_floating_point() else made

        monkeypatch.setattr(owner, name, poisoned)
    if not ON_GPU:
        monkeypatch.setattr(attention, "MAX_SPLITS", 2)


def assert_near(ours, theirs, tolerance, name):
    atol = tolerance * float(theirs.float().nan_to_num().abs().max()) if theirs.numel() else 0
    torch.testing.assert_close(
        ours.float(), theirs.float(), atol=atol, rtol=0, equal_nan=name == "pool", msg=lambda said: f"{name}: {said}"
    )


def hold_to_the_reference(ops):
    """From now on, each op is also computed by the reference, from a copy of its inputs and the pool."""
    oracle, called, tolerance = ReferenceOps(ops.spec, ops.sizes, DEVICE), set(), TOLERANCES[ops.sizes.dtype]
    one_step_of_kv = TOLERANCES.get(ops.sizes.kv_dtype, 1 / 8)

    def checked(name, op):
        def call(*args, **options):
            oracle.pool = ops.pool.clone()
            copies = [each.clone() if isinstance(each, torch.Tensor) else each for each in args]
            theirs, ours = getattr(oracle, name)(*copies, **options), op(*args, **options)
            assert_near(ours, theirs, tolerance, name)
            assert_near(ops.pool, oracle.pool, one_step_of_kv, "pool")
            called.add(name)
            return ours

        return call

    for name in OPS:
        setattr(ops, name, checked(name, getattr(ops, name)))
    return called


@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        pytest.param(RAGGED, sizes_of(HALF, 24), id="ragged"),
        pytest.param(GPT_OSS, sizes_of(HALF), id="gpt-oss"),
        pytest.param(replace(INT8, heads=2, layers=1), sizes_of(HALF), id="int8"),
        pytest.param(replace(FP8, heads=2), sizes_of(HALF, kv_dtype=torch.float8_e4m3fn), id="fp8"),
        pytest.param(LARGE, sizes_of(HALF), id="large", marks=on_gpu),
        pytest.param(replace(LARGE, stored_as="fp8"), sizes_of(HALF), id="large fp8", marks=on_gpu),
    ],
)
def test_each_op_matches_the_reference(spec, sizes):
    ops = CudaOps(spec, sizes, DEVICE)
    forward, called = ops.compile(load(ops)), hold_to_the_reference(ops)
    sequences = sequences_of(1, 17, 70, 129, 255) if ON_GPU else sequences_of(1, 5, 35)
    assert logits_of(forward, sequences, sizes.block_size, seed=2, longest_chunk=len(sequences[-1])).isfinite().all()
    assert called >= {"norm", "linear", "store", "attend", "add_experts" if spec.experts else "gated_linear"}


@pytest.mark.parametrize("spec", [replace(PLAIN, layers=1), GPT_OSS, pytest.param(LARGE, marks=on_gpu)])
def test_a_graph_gives_what_an_eager_step_does_whatever_it_ran_before(spec):
    ops = CudaOps(spec, sizes := sizes_of(HALF), DEVICE)
    eager = ops.compile(model := load(ops))
    graphs = DecodeGraphs(model, spec, sizes, DEVICE, Capturer() if ON_GPU else lambda run: run)
    tables = [[range(first, first + 3), range(first + 3, first + 6)][: len(spec.windows)] for first in range(1, 49, 6)]
    lengths = [3 + 2 * row for row in range(8 if ON_GPU else 3)]
    eager(Step.of([Stretch([row] * length, 0, tables[row], 0) for row, length in enumerate(lengths)], 16))
    for counts in [1] * len(lengths), [1], [3, 1], [1, 1, 1]:  # A count above 1 is a draft.
        step = Step.of([Stretch([7] * n, lengths[row], tables[row], n) for row, n in enumerate(counts)], 16)
        assert graphs.covers(step)
        assert_near(graphs(step).clone(), eager(step), TOLERANCES[HALF], "logits")
        lengths[: len(counts)] = [length + count for length, count in zip(lengths, counts, strict=False)]
