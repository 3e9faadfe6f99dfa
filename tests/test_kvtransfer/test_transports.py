import contextlib

import pytest
import torch

from baton import worker_pb2 as pb
from kvtransfer.memory import Range, TransferError, allocate, merge
from kvtransfer.transports import Transports

CPU = torch.device("cpu")
SIZE = 40 << 20
RANGES = [Range(5, 1000, 20 << 20), Range(SIZE - 7, 0, 7), Range(0, SIZE - 1, 1)]


@contextlib.contextmanager
def loan_of(memory, ranges):
    lender = Transports("127.0.0.1", "token", tcp_only=False)
    with contextlib.closing(lender.port), lender.port.offer(memory, ranges) as ticket:
        yield pb.Loan(endpoint=lender.endpoint(memory), ticket=ticket)


def pull(loan, memory, ranges, token="token", tcp_only=True):
    borrower = Transports("127.0.0.1", token, tcp_only=tcp_only)
    with contextlib.closing(borrower.port):
        return borrower.pull("127.0.0.1", loan, memory, ranges)


@pytest.mark.parametrize("case", ["same host", "forced", "other host", "unmappable"])
def test_exactly_the_ranges_arrive(case):
    source, target, expected = allocate(SIZE, CPU), allocate(SIZE, CPU), torch.zeros(SIZE, dtype=torch.uint8)
    source.bytes.random_(1, 256)
    for start, to, size in RANGES:
        expected[to : to + size] = source.bytes[start : start + size]
    with loan_of(source, RANGES) as loan:
        if case == "other host":
            loan.endpoint.pid_space = "elsewhere"
        if case == "unmappable":
            loan.endpoint.segment = "gone"
        transport = pull(loan, target, RANGES, tcp_only=case == "forced")
    assert transport == ("shared_memory" if case == "same host" else "tcp")
    assert torch.equal(target.bytes, expected)


@pytest.mark.parametrize(("token", "ticket"), [("wrong", None), ("token", bytes(16))])
def test_the_tcp_port_needs_the_token_and_a_live_ticket(token, ticket):
    source, target, ranges = allocate(64, CPU), allocate(64, CPU), [Range(0, 0, 64)]
    source.bytes.fill_(1)
    with loan_of(source, ranges) as loan, pytest.raises(TransferError):
        loan.ticket = ticket or loan.ticket
        pull(loan, target, ranges, token)
    assert not target.bytes.any()


def test_ranges_merge_only_if_adjacent_on_both_sides():
    ranges = [Range(0, 8, 4), Range(4, 12, 4), Range(8, 20, 4), Range(16, 24, 4)]
    assert merge(ranges) == [Range(0, 8, 8), *ranges[2:]]
