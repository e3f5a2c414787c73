"""Memory whose neighbours cannot be touched."""

import ctypes
import mmap

import torch


def fenced(count, dtype, at_end=True):
    """A tensor that ends, or starts, right at a page that cannot be touched."""
    size = count * dtype.itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, room + 2 * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    for offset in (0, mmap.PAGESIZE + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start + offset), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return torch.frombuffer(pages, dtype=dtype, count=count, offset=mmap.PAGESIZE + (room - size) * at_end)
