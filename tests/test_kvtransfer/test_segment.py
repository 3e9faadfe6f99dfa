from kvtransfer.segment import HUGE_PAGE_BYTES, Segment


def test_every_holder_maps_the_same_bytes_where_huge_pages_can_back_them():
    made = Segment.create("test-aligned", 3 * HUGE_PAGE_BYTES - 5)
    found = Segment.find(made.name)
    made.bytes[0], made.bytes[-1] = 7, 9
    assert (found.bytes[0], found.bytes[-1], len(found.bytes)) == (7, 9, 3 * HUGE_PAGE_BYTES)
    assert made.bytes.ctypes.data % HUGE_PAGE_BYTES == found.bytes.ctypes.data % HUGE_PAGE_BYTES == 0
