import pytest

from baton import worker_pb2 as pb
from baton.record import Record


@pytest.mark.parametrize(("largest", "width"), [(0, 1), (255, 1), (256, 2), (151_935, 3), (2**32 - 1, 4)])
def test_a_prompt_crosses_the_wire_whole_in_as_few_bytes_as_its_ids_need(largest, width):
    record = Record([largest // 3, largest, 0, largest // 2, largest], pb.Sampling())
    wire = record.to_wire(record.sequences[0])
    assert (list(Record.from_wire(wire).prompt), len(wire.prompt.data)) == (record.prompt, 5 * width)
