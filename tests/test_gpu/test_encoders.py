"""The models that hear and see, on each kind of ops. The cluster's tests hold the tuned CPU ops to transformers."""

from array import array

import pytest
import torch

from baton import worker_pb2 as pb
from baton.checkpoint import Checkpoint
from baton.record import Record
from tests import models
from tests.cluster import make_config
from tests.gpu import DEVICE
from tests.media import file_of, noise, picture
from worker_engine import rank, runner
from worker_engine.batch import Chunk, Stretch
from worker_engine.job import Job
from worker_engine.ops.cuda import attention
from worker_engine.ops.cuda import ops as cuda
from worker_engine.ops.reference import ReferenceOps

pytestmark = pytest.mark.gpu

CASES = {
    "whisper": (models.build_whisper, noise(1).tobytes(), pb.Medium(start=0, stop=112)),
    "smolvlm": (models.build_smolvlm, file_of(picture()), pb.Medium(part=1, start=100, stop=109)),
}


def logits_of(folder, file, medium):
    """A prompt in two chunks that part within the medium, and then a step of two beams."""
    config = make_config(folder, both={"kv_cache_config": {"max_tokens": 256}, "max_batch_size": 4})
    model = runner.Runner(config, config.generation_servers, Checkpoint(folder))
    model.device_tier.memories[0].bytes.fill_(0xFF)
    job, blocks = Job(Record(list(range(115)), pb.Sampling(), media=[medium]), 16), array("i", range(9, 1, -1))
    job.files, prompt, cut = {b"": file}, job.record.prompt, medium.start + 5
    steps = [
        Chunk(job, prompt[:cut], 0, [blocks], 0),
        Chunk(job, prompt[cut:], cut, [blocks], 2),
        Chunk(
            job, [5], 115, [blocks], 1, beams=[Stretch([6], 115, [[*blocks[:-1], 12]], 1)], clones=[(blocks[-1], 12)]
        ),
    ]
    return torch.cat([model.forward([chunk]).cpu().clone() for chunk in steps])


@pytest.mark.parametrize("family", CASES)
def test_the_tuned_ops_match_the_reference(family, tmp_path, monkeypatch):
    build, file, medium = CASES[family]
    build(tmp_path)
    found = [logits_of(tmp_path, file, medium)]
    monkeypatch.setattr(attention, "MAX_SPLITS", 2)
    monkeypatch.setattr(cuda.CudaOps, "finish", lambda _: None)
    monkeypatch.setattr(cuda, "Capturer", lambda: lambda run: run)
    for kind in (cuda.CudaOps, ReferenceOps):
        monkeypatch.setattr(rank, "choose_ops", lambda _, spec, sizes, __, kind=kind: kind(spec, sizes, DEVICE))
        found.append(logits_of(tmp_path, file, medium))
    assert len(found[-1]) == 4
    for ours in found[:-1]:
        torch.testing.assert_close(ours, found[-1], atol=1e-4, rtol=0)
