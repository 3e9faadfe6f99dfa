"""What loading a model takes, and how a pool is sized."""

import json
import subprocess
import sys

import pytest
import torch

from baton.checkpoint import Checkpoint
from baton.config.schema import KvCacheConfig
from baton.errors import ConfigError
from tests import models
from tests.cluster import make_config
from worker_engine import sizing
from worker_engine.runner import Runner

GIB = 1 << 30
LOAD = """
import json, re, sys
from pathlib import Path
import worker_engine.ops.cpu.ops
from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from worker_engine.rank import Rank

def taken(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

config = Config(device="cpu")
servers = config.generation_servers.model_copy(update={"tensor_parallel_size": int(sys.argv[2])})
Path("/proc/self/clear_refs").write_text("5")
before = taken("VmRSS")
rank = Rank(config, servers, Checkpoint(Path(sys.argv[1])))
print(json.dumps([taken("VmHWM") - before, taken("RssShmem")]))
"""


@pytest.mark.slow
def test_a_rank_streams_in_its_own_share_of_a_sharded_checkpoint(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 32, "vocab_size": 16_000}
    model = models.build(tmp_path, num_attention_heads=8, head_dim=64, **sizes)
    (tmp_path / "model.safetensors").unlink()
    model.save_pretrained(tmp_path, max_shard_size="100MB")
    for ranks in (1, 2):
        peak, kept = json.loads(subprocess.check_output([sys.executable, "-c", LOAD, tmp_path, str(ranks)]))
        share = 4 * model.num_parameters() / ranks
        assert kept == pytest.approx(share, rel=0.02) and peak < 1.2 * share


def test_the_rehearsed_step_is_as_large_as_any_can_be(tiny, monkeypatch):
    config = make_config(tiny, both={"max_seq_len": 100, "max_num_tokens": 250, "max_batch_size": 4})
    runner, drawn = Runner(config, config.generation_servers, Checkpoint(tiny)), []
    draw = runner.ops.draw
    monkeypatch.setattr(runner.ops, "draw", lambda *args: drawn.extend(draw(*args)))
    runner.rehearse_largest_step()
    assert len(drawn) == 250


def test_a_gpus_pool_is_what_the_measured_step_leaves_within_the_workers_share(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (55 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 20 * GIB)
    assert [sizing.measure_room(None, share) / GIB for share in (1, 0.5, 0.25)] == [55, 19, 0]
    half = KvCacheConfig(free_gpu_memory_fraction=0.5)
    assert sizing.count_gpu_blocks(half, [1 << 20, 2 << 20], 1, [30 * GIB, 40 * GIB]) == 10 << 10
    with pytest.raises(ConfigError, match=r"32,768 tokens takes 4\.0 GiB, and 3\.0 GiB are left"):
        sizing.count_gpu_blocks(KvCacheConfig(max_tokens=32_768), [1 << 20], 2, [3 * GIB])
