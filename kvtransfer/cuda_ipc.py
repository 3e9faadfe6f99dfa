"""Between GPUs of one host: the borrower maps the lender's pool and copies on a side stream.

This calls the driver itself. Torch's own sharing keeps a counter file in /dev/shm, which a killed worker would
leave behind, and names GPUs by index, which differs between workers that Ray gave different GPUs.
"""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p

import torch

from kvtransfer.memory import Memory, Range, TransferError

LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def export(memory: Memory) -> tuple[bytes, int]:
    """A handle to the allocation that holds `memory`, and the memory's offset in it."""
    address, base, size, handle = memory.bytes.data_ptr(), c_uint64(), c_size_t(), _Handle()
    _call(memory.bytes.device, "cuMemGetAddressRange_v2", byref(base), byref(size), c_uint64(address))
    _call(memory.bytes.device, "cuIpcGetMemHandle", byref(handle), base)
    return bytes(handle), address - base.value


class CudaMapping:
    transport = "cuda_ipc"

    def __init__(self, handle: bytes, offset: int, device: torch.device) -> None:
        base = c_uint64()
        _call(device, "cuIpcOpenMemHandle_v2", byref(base), _Handle.from_buffer_copy(handle), LAZY_ENABLE_PEER_ACCESS)
        weakref.finalize(self, _call, device, "cuIpcCloseMemHandle", base).atexit = False
        self._address = base.value + offset

    def copy_to(self, memory: Memory, ranges: Sequence[Range]) -> None:
        device, stream = memory.bytes.device, torch.cuda.Stream(memory.bytes.device)
        try:
            for source, target, size in ranges:
                addresses = c_uint64(memory.bytes.data_ptr() + target), c_uint64(self._address + source)
                _call(device, "cuMemcpyAsync", *addresses, c_size_t(size), c_void_p(stream.cuda_stream))
        finally:
            stream.synchronize()


def _call(device: torch.device, function: str, *args: object) -> None:
    torch.cuda.current_stream(device).query()  # Makes the device's context current on this thread.
    if status := getattr(_driver(), function)(*args):
        raise TransferError(f"{function} failed with CUDA error {status}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
