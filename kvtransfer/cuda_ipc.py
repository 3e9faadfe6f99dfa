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

from kvtransfer.memory import Columns, Memory, Range, TransferError

LAZY_ENABLE_PEER_ACCESS = 1
UNIFIED_MEMORY = 4


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class _Side(ctypes.Structure):
    """One end of a `CUDA_MEMCPY2D`."""

    _fields_ = (
        ("x", c_size_t),
        ("y", c_size_t),
        ("memory_type", ctypes.c_uint),
        ("host", c_void_p),
        ("address", c_uint64),
        ("array", c_void_p),
        ("pitch", c_size_t),
    )


class _Copy(ctypes.Structure):
    _fields_ = (("source", _Side), ("target", _Side), ("width", c_size_t), ("height", c_size_t))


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

    def as_tensor(self, size_bytes: int) -> torch.Tensor:
        """Only on a GPU that this process can see. The tensor keeps the mapping alive."""
        self.__cuda_array_interface__ = {
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (self._address, False),
            "version": 2,
        }
        return torch.as_tensor(self)

    def copy_to(self, source: Columns, target: torch.Tensor, ranges: Sequence[Range]) -> None:
        device, stream = target.device, torch.cuda.Stream(target.device)
        try:
            for start, to, size in ranges:
                here, there = target[to].data_ptr(), self._address + start * source.rows * source.pitch + source.offset
                if source.width == source.pitch and target.is_contiguous():
                    count = c_size_t(size * source.rows * source.pitch)
                    _call(device, "cuMemcpyAsync", c_uint64(here), c_uint64(there), count, c_void_p(stream.cuda_stream))
                    continue
                ends = (there, source.pitch), (here, target.stride(1))
                sides = (_Side(memory_type=UNIFIED_MEMORY, address=address, pitch=pitch) for address, pitch in ends)
                rectangle = _Copy(*sides, source.width, size * source.rows)
                _call(device, "cuMemcpy2DAsync_v2", byref(rectangle), c_void_p(stream.cuda_stream))
        finally:
            stream.synchronize()


def _call(device: torch.device, function: str, *args: object) -> None:
    torch.cuda.current_stream(device).query()  # Makes the device's context current on this thread.
    if status := getattr(_driver(), function)(*args):
        raise TransferError(f"{function} failed with CUDA error {status}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
