import os

import torch

from kvtransfer.segment import HUGE_PAGE_BYTES
from worker_engine import tier
from worker_engine.tier import Layout, Tier


def test_warming_supplies_each_page_ahead_once_and_changes_no_byte(monkeypatch):
    monkeypatch.setattr(tier, "WARM_BYTES", 2 * HUGE_PAGE_BYTES)
    pool = Tier(Layout(1, 1, HUGE_PAGE_BYTES // 2), 11, [torch.device("cpu")])
    (memory,) = pool.memories
    memory.bytes[: pool.block_bytes] = 7

    def supplied_pages():
        return os.fstat(memory.segment.descriptor).st_blocks * 512 // HUGE_PAGE_BYTES

    next(pool.warm(1))  # Interrupted.
    assert (len(list(pool.warm(1))), supplied_pages()) == (2, 3)
    assert (len(list(pool.warm(1))), len(list(pool.warm(6))), len(list(pool.warm(10)))) == (0, 2, 1)
    assert memory.bytes.sum() == 7 * pool.block_bytes
