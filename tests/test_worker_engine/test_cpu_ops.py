import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.cluster import ProcessCluster
from tests.test_worker_engine.forward import (
    FP8,
    GPT_OSS,
    INT8,
    NARROW,
    PLAIN,
    RAGGED,
    SLIDING,
    load,
    logits_of,
    reference,
    sequences_of,
    sizes_of,
)
from worker_engine.batch import Stretch
from worker_engine.ops.cpu import tasks
from worker_engine.ops.cpu.ops import CpuOps
from worker_engine.ops.step import Step

SEQUENCES = sequences_of(1, 16, 33, 150)
CASES = [
    (PLAIN, sizes_of(), 2e-5),
    (RAGGED, sizes_of(block_size=24), 2e-5),
    (NARROW, sizes_of(block_size=4), 2e-5),
    (PLAIN, sizes_of(torch.bfloat16, 64), 1e-2),
    (RAGGED, sizes_of(torch.bfloat16, 5), 1e-2),
    (RAGGED, sizes_of(torch.float16), 2e-3),
    (SLIDING, sizes_of(block_size=24), 2e-5),
    (SLIDING, sizes_of(block_size=5), 2e-5),
]
QUANTIZED = [
    pytest.param(GPT_OSS, sizes_of(), 2e-5, marks=pytest.mark.slow),
    pytest.param(INT8, sizes_of(), 2e-5, marks=pytest.mark.slow),
    pytest.param(FP8, sizes_of(kv_dtype=torch.float8_e4m3fn), 2e-2, marks=pytest.mark.slow),
]


def tuned(spec, sizes):
    ops = CpuOps(spec, sizes, "the tests' dummy weights")
    return ops.compile(load(ops))


@pytest.mark.parametrize(("spec", "sizes", "tolerance"), CASES + QUANTIZED)
def test_logits_match_the_reference(spec, sizes, tolerance):
    ours, theirs = (logits_of(each(spec, sizes), SEQUENCES, sizes.block_size) for each in (tuned, reference))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("spec", "sizes", "_"), CASES + QUANTIZED)
def test_logits_are_the_same_bits_in_any_batch_and_chunking(spec, sizes, _):
    forward = tuned(spec, sizes)
    alone = logits_of(forward, SEQUENCES, sizes.block_size)
    for seed in range(5):
        assert torch.equal(logits_of(forward, SEQUENCES, sizes.block_size, seed), alone)


@pytest.mark.parametrize(
    ("spec", "sizes"),
    [(PLAIN, sizes_of()), (RAGGED, sizes_of(torch.bfloat16, 5)), (replace(SLIDING, sliding_layers=(1,)), sizes_of())],
)
def test_sequences_that_share_a_prefix_read_it_together_and_get_the_bits_that_they_would_alone(
    spec, sizes, monkeypatch
):
    forward, size, (prefix,) = tuned(spec, sizes), sizes.block_size, sequences_of(160)
    common, steps, free = list(range(160 // size)), [], iter(range(160 // size, 80))
    forward(Step.of([Stretch(prefix, 0, [common, [80 + each for each in common]], 0)], size))
    for row, (kept, own, rows) in enumerate([(160, 1, 1), (160, 9, 2), (145, 21, 1), (160, 3, 1), (130, 1, 1)]):
        start = kept - kept % size
        tokens = prefix[start:kept] + [row] * (own + rows)
        table = common[: start // size] + [next(free) for _ in range(0, len(tokens), size)]
        tables = [table, [80 + each for each in table]]
        forward(Step.of([Stretch(tokens[:-rows], start, tables, 0)], size))
        steps.append(Stretch(tokens[-rows:], kept + own, tables, rows))
    alone = torch.cat([forward(Step.of([each], size)).clone() for each in steps])

    made, spans_of = [], tasks.spans_of

    def as_on_one_core(step, geometry, windows):
        made.append(spans_of(step, geometry._replace(cores=1), windows))
        return made[-1]

    monkeypatch.setattr(tasks, "spans_of", as_on_one_core)
    assert torch.equal(forward(Step.of(steps, size)), alone)
    assert made[0][0].shared.max() >= 144


@pytest.mark.slow
def test_the_tiles_of_another_vector_width_give_the_same_bits(tmp_path):
    program = f"""
from worker_engine.ops.cpu import panels
panels.SUMS, panels.TILE_ROWS = (24, 12) if panels.SUMS == 6 else (6, 6)
from tests.test_worker_engine.test_cpu_ops import *
torch.save(logits_of(tuned(RAGGED, sizes_of(torch.bfloat16)), SEQUENCES, 16), "{tmp_path}/logits")
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, check=True)
    assert torch.equal(
        torch.load(tmp_path / "logits"), logits_of(tuned(RAGGED, sizes_of(torch.bfloat16)), SEQUENCES, 16)
    )


def test_workers_of_one_host_map_one_copy_of_the_weights(tiny):
    with ProcessCluster(tiny) as cluster:
        maps = [Path(f"/proc/{process.pid}/maps").read_text().splitlines() for process in cluster.hosted.values()]
    inodes = [{line.split()[4] for line in lines if "baton-weights" in line} for lines in maps]
    assert len(inodes[0]) == 1
    assert inodes[0] == inodes[1]


def test_a_worker_takes_all_cores_only_while_its_neighbours_are_idle():
    import numba
    import numpy as np

    from worker_engine.ops.cpu import cores

    share = numba.njit(lambda board, seat: cores.share(board, seat, 8))
    board = np.zeros(cores.SEATS, np.int64)
    board[0] = 2**62
    assert (share(board, 0), share(board, 1)) == (8, 4)
    board[0] = 1  # A claim that has lapsed, as a killed worker's does.
    assert share(board, 1) == 8
