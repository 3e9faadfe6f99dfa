import contextlib
import os

import pytest
import torch

from kvtransfer.memory import Columns, Range, TransferError, allocate
from kvtransfer.segment import Segment
from kvtransfer.transports import Transports
from worker_engine.tier import ranges

CPU = torch.device("cpu")
BLOCKS, ROWS, PITCH = 80, 512, 1024
RANGES = [Range(5, 10, 40), Range(BLOCKS - 7, 0, 7), Range(0, BLOCKS - 1, 1)]
WHOLE = Columns(ROWS, PITCH, 0, PITCH)


@contextlib.contextmanager
def loan_of(memory, columns):
    lender = Transports("127.0.0.1", "token", tcp_only=False)
    with contextlib.closing(lender.port), lender.port.offer(columns.of(memory.bytes), RANGES) as ticket:
        yield lender.endpoint(memory), ticket


def pull(endpoint, ticket, columns, target, token="token", tcp_only=True):
    borrower = Transports("127.0.0.1", token, tcp_only=tcp_only)
    with contextlib.closing(borrower.port):
        return borrower.pull("127.0.0.1", endpoint, ticket, columns, target, RANGES)


@pytest.mark.parametrize("case", ["same host", "forced", "other host", "unmappable"])
@pytest.mark.parametrize(
    ("taken", "placed"),
    [
        (WHOLE, WHOLE),
        (Columns(ROWS, PITCH, 24, 100), Columns(ROWS, 100, 0, 100)),
        (WHOLE, Columns(ROWS, 1100, 70, PITCH)),
    ],
)
def test_exactly_the_ranges_arrive(case, taken, placed):
    source, target = (allocate(BLOCKS * ROWS * each.pitch, CPU) for each in (taken, placed))
    source.bytes.view(torch.int64).random_()
    expected = torch.zeros(BLOCKS, ROWS, placed.pitch, dtype=torch.uint8)
    for start, to, size in RANGES:
        blocks = source.bytes.view(BLOCKS, ROWS, -1)[start : start + size]
        expected[to : to + size].narrow(2, *placed[2:]).copy_(blocks.narrow(2, *taken[2:]))
    with loan_of(source, taken) as (endpoint, ticket):
        if case == "other host":
            endpoint.pid_space = "elsewhere"
        if case == "unmappable":
            endpoint.segment = "gone"
        transport = pull(endpoint, ticket, taken, placed.of(target.bytes), tcp_only=case == "forced")
    assert transport == ("shared_memory" if case == "same host" else "tcp")
    assert torch.equal(target.bytes, expected.flatten())


@pytest.mark.parametrize(("token", "wrong_ticket"), [("wrong", None), ("token", bytes(16))])
def test_the_tcp_port_needs_the_token_and_a_live_ticket(token, wrong_ticket):
    source, target, columns = allocate(BLOCKS, CPU), allocate(BLOCKS, CPU), Columns(1, 1, 0, 1)
    source.bytes.fill_(1)
    with loan_of(source, columns) as (endpoint, ticket), pytest.raises(TransferError):
        pull(endpoint, wrong_ticket or ticket, columns, columns.of(target.bytes), token)
    assert not target.bytes.any()


def test_blocks_share_a_range_only_if_adjacent_on_both_sides():
    assert ranges([0, 1, 2, 3, 7, 8], [8, 9, 10, 4, 5, 6]) == [Range(0, 8, 3), Range(3, 4, 1), Range(7, 5, 2)]


def test_a_pool_needs_nothing_that_condas_python_lacks(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    segment = allocate(10, torch.device("cpu")).segment
    assert Segment.find(segment.name, os.getpid()) and not os.get_inheritable(segment.descriptor)
