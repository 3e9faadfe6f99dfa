"""What a worker needs of whatever runs its steps: a model on its devices, or a simulation of one."""

from collections.abc import Sequence
from typing import Protocol

from baton import worker_pb2 as pb
from worker_engine.batch import Chunk, Sample
from worker_engine.chunking import Limits
from worker_engine.tier import Tier


class Device(Protocol):
    device: str
    fingerprint: pb.Fingerprint
    blocks: int
    host_blocks: int
    block_bytes: int
    longest_tokens: int
    """How many tokens' KV the pool can hold of one sequence."""
    device_tier: Tier
    host_tier: Tier

    def run(self, chunks: Sequence[Chunk]) -> list[Sample]: ...

    def wait_for_transfer(self, blocks: int) -> None:
        """For as long as copying them would have taken, had they been real."""

    def limits(self, max_draft_len: int) -> Limits: ...

    def rest(self) -> None:
        """No step is coming for now."""

    def close(self) -> None: ...
