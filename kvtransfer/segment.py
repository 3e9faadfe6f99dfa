"""Memory that the processes of one host can share.

A segment has no name in any file system. Others reach it through `/proc`, by way of a process that holds it, and
the kernel frees it with its last holder. So no exit, however sudden, leaves shared memory behind.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import weakref
from pathlib import Path
from typing import Self

import numpy as np

from baton.folders import cache_folder

LIBC = ctypes.CDLL(None, use_errno=True)
MFD_CLOEXEC, MAP_FIXED, MADV_POPULATE_WRITE, MADV_COLLAPSE = 1, 16, 23, 25
HUGE_PAGE_BYTES = 2 << 20


class Segment:
    def __init__(self, name: str, descriptor: int) -> None:
        self.name = name
        self.descriptor = descriptor
        self.bytes = _map_aligned(descriptor)
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def create(cls, name: str, size_bytes: int) -> Self:
        """A new segment of zeros. Pages cost memory only once touched."""
        # Not `os.memfd_create`, which conda's builds of Python lack.
        if (descriptor := LIBC.memfd_create(f"baton-{name}".encode(), MFD_CLOEXEC)) < 0:
            raise _last_error()
        os.ftruncate(descriptor, (-(-size_bytes // HUGE_PAGE_BYTES) + 1) * HUGE_PAGE_BYTES)
        return cls(name, descriptor)

    @classmethod
    def find(cls, name: str, pid: int | str = "[0-9]*") -> Self | None:
        """The segment of this name that one of this user's processes holds, if there is one."""
        for process in Path("/proc").glob(str(pid)):
            with contextlib.suppress(OSError):  # The process has gone, or is closed to us.
                if process.stat().st_uid == os.getuid():
                    for link in (process / "fd").iterdir():
                        if _leads_to(link, name):
                            return cls(name, os.open(link, os.O_RDWR))
        return None

    @classmethod
    def join(cls, name: str, size_bytes: int) -> Self:
        """The host's segment of this name, created by whoever asks first."""
        with (cache_folder() / "segments.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return cls.find(name) or cls.create(name, size_bytes)

    def use_huge_pages(self, size_bytes: int) -> None:
        """Ask for huge pages under the first `size_bytes`. A kernel that declines leaves ordinary ones."""
        self._advise(0, size_bytes, MADV_COLLAPSE)

    def supply_page(self, offset: int) -> int:
        """Has the kernel supply the huge page at `offset` now, or else its small ones. Returns where it ends."""
        start = offset - offset % HUGE_PAGE_BYTES
        self._advise(start, start + 1, MADV_POPULATE_WRITE)  # A page that is all hole cannot be collapsed.
        for advice in (MADV_COLLAPSE, MADV_POPULATE_WRITE):
            self._advise(start, start + HUGE_PAGE_BYTES, advice)
        return start + HUGE_PAGE_BYTES

    def _advise(self, start: int, stop: int, advice: int) -> None:
        if count := len(self.bytes[start:stop]):
            LIBC.madvise(ctypes.c_void_p(self.bytes.ctypes.data + start), ctypes.c_size_t(count), advice)


def _map_aligned(descriptor: int) -> np.ndarray:
    """Huge pages need an aligned address, which the kernel does not pick. The file's last page is room to shift."""
    room = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
    aligned = room[-room.ctypes.data % HUGE_PAGE_BYTES :][: len(room) - HUGE_PAGE_BYTES]
    place, access = (
        (ctypes.c_void_p(aligned.ctypes.data), ctypes.c_size_t(len(aligned))),
        mmap.PROT_READ | mmap.PROT_WRITE,
    )
    if LIBC.mmap(*place, access, mmap.MAP_SHARED | MAP_FIXED, descriptor, ctypes.c_long(0)) == -1:
        raise _last_error()
    return aligned


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _leads_to(link: Path, name: str) -> bool:
    try:
        return str(link.readlink()) == f"/memfd:baton-{name} (deleted)"
    except FileNotFoundError:  # Closed since it was listed.
        return False
