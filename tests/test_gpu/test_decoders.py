"""Without a GPU the kernels run in Triton's interpreter, whose bfloat16 products are wrong; so float16 stands in."""

import functools
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.gpu import DEVICE, ON_GPU
from tests.test_worker_engine.forward import (
    FP8,
    GPT_OSS,
    INT8,
    NARROW,
    PLAIN,
    RAGGED,
    load,
    logits_of,
    reference,
    sequences_of,
    sizes_of,
)
from worker_engine.ops.cuda import attention
from worker_engine.ops.cuda.graphs import DecodeGraphs
from worker_engine.ops.cuda.ops import CudaOps

pytestmark = pytest.mark.gpu


def eager(spec, sizes):
    ops = CudaOps(spec, sizes, DEVICE)
    return ops.compile(load(ops))


@pytest.mark.parametrize(
    ("spec", "sizes", "tolerance"),
    [
        (replace(PLAIN, layers=1), sizes_of(torch.float16), 1e-2),
        (RAGGED, sizes_of(block_size=24), 5e-5),
        (replace(NARROW, layers=1), sizes_of(block_size=4), 5e-5),
        (GPT_OSS, sizes_of(), 5e-5),
        (replace(INT8, layers=1, heads=2), sizes_of(), 5e-5),
        (replace(FP8, heads=2), sizes_of(kv_dtype=torch.float8_e4m3fn), 2e-2),
    ],
)
def test_kernels_match_the_reference(spec, sizes, tolerance, monkeypatch):
    monkeypatch.setattr(attention, "MAX_SPLITS", 4)  # The interpreter takes milliseconds for each program.
    sequences = sequences_of(1, 17, 70)
    ours = logits_of(eager(spec, sizes), sequences, sizes.block_size, seed=1, longest_chunk=30)
    torch.testing.assert_close(
        ours, logits_of(reference(spec, sizes), sequences, sizes.block_size), atol=tolerance, rtol=0
    )


def test_a_decode_step_padded_for_a_graph_equals_the_reference_and_writes_only_its_own_slots(monkeypatch):
    from worker_engine.batch import Stretch
    from worker_engine.ops.step import Step

    monkeypatch.setattr(attention, "MAX_SPLITS", 2)
    spec, sizes = replace(PLAIN, layers=1), sizes_of()
    ops = CudaOps(spec, sizes, DEVICE)
    model, theirs = load(ops), reference(spec, sizes)
    graphs = DecodeGraphs(model, spec, sizes, DEVICE, capture=lambda run: run)
    prefill = Step.of([Stretch([row] * 40, 0, [range(3 * row + 1, 3 * row + 4)], 0) for row in range(3)], 16)
    decode = Step.of([Stretch([9], 40, [table], 1) for table in prefill.behind[0].tables], 16)
    assert graphs.covers(decode) and not graphs.covers(prefill)
    ops.compile(model)(prefill), theirs(prefill)
    torch.testing.assert_close(graphs(decode).cpu(), theirs(decode), atol=5e-5, rtol=0)
    assert ops.pool[0].isnan().all() and ops.pool[-1].isnan().all()


def test_flash_attention_is_given_what_its_interface_asks_for():
    def varlen(
        q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, *, seqused_k, block_table, causal, window_size, fa_version
    ):
        assert causal and window_size == [8, 0]
        assert cu_seqlens_q.dtype == seqused_k.dtype == block_table.dtype == torch.int32
        assert max_seqlen_q >= cu_seqlens_q.diff().max() and max_seqlen_k >= seqused_k.max()
        assert k.shape[1:] == (16, PLAIN.kv_heads, PLAIN.head_dim) and k.stride(-1) == q.stride(-1) == 1
        outputs = []
        for queries, length, table in zip(q.split(cu_seqlens_q.diff().tolist()), seqused_k, block_table, strict=True):
            keys, values = (each[table].flatten(0, 1)[:length].repeat_interleave(2, dim=1) for each in (k, v))
            scores = torch.einsum("qhd,khd->hqk", queries, keys) / PLAIN.head_dim**0.5
            hidden = torch.ones_like(scores, dtype=torch.bool).triu(int(length) - len(queries) + 1)
            hidden |= torch.ones_like(hidden).tril(int(length) - len(queries) - window_size[0] - 1)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), values))
        return torch.cat(outputs)

    spec, sequences = replace(PLAIN, layers=1, window=9, sliding_layers=(0,)), sequences_of(3, 20)
    ops = CudaOps(spec, sizes_of(), DEVICE)
    ops._attention = functools.partial(attention.flash_attention, varlen, 2)
    ours = logits_of(ops.compile(load(ops)), sequences, 16, seed=0)
    torch.testing.assert_close(ours, logits_of(reference(spec, sizes_of()), sequences, 16), atol=5e-5, rtol=0)


@pytest.mark.skipif(ON_GPU, reason="there they are compiled as they run")
def test_every_kernel_compiles_for_sm_90(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    compiled = subprocess.check_output([sys.executable, "-m", "tests.test_gpu.compile_sm_90"], env=environment)
    assert set(compiled.decode().split()) == {"norm", "gate", "store", "attend", "merge", "multiply"}
