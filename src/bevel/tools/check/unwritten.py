"""Memory that nothing has written. It holds `POISON`, so whoever writes or copies it needs no watching.

A storage of PyTorch's that may hold poison has a `History`. In any other, the same bits are data.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bevel.errors import Location
from bevel.ir.address_space import array_at
from bevel.ir.types import Array
from bevel.runtime.tensors import is_torch_tensor
from bevel.tools.check.findings import Related
from bevel.tools.check.records import POISON

_HISTORY = "_bevel_unwritten"
_WORD = 4  # bytes. Shorter integers would often look like poison by chance.
_BYTES = np.array([POISON], np.uint64).view(np.uint8)


@dataclass
class History:
    places: dict[Location, str] = field(default_factory=dict)  # where it was allocated, and the loads that moved it
    stores: dict[Location, str] = field(default_factory=dict)  # of the last kernel that wrote here, with its name

    def extend(self, source: History | None) -> None:
        if source:
            self.places, self.stores = self.places | source.places, self.stores or source.stores

    @property
    def related(self) -> list[Related]:
        return [Related(*item) for item in self.places.items()]


def storage_of(tensor: Any) -> Any:
    """None unless it is an ordinary tensor in this process's memory."""
    with contextlib.suppress(RuntimeError):  # sparse and wrapped tensors have none
        if is_torch_tensor(tensor) and (storage := tensor.untyped_storage()).device.type == "cpu":
            return storage if storage.data_ptr() else None
    return None


def history_of(tensor: Any) -> History | None:
    return getattr(storage_of(tensor), _HISTORY, None)


def track(tensor: Any, source: History | None = None) -> History:
    history = history_of(tensor) or History()
    history.extend(source)
    if (storage := storage_of(tensor)) is not None:
        setattr(storage, _HISTORY, history)
    return history


def bytes_at(start: int, count: int) -> Array:
    return array_at(start, (count,), np.dtype(np.uint8), (1,))


def _all_bytes(tensor: Any) -> Array:
    return bytes_at((storage := storage_of(tensor)).data_ptr(), storage.nbytes())


def pairs_in(data: Array) -> Array:
    """Which pairs of bytes are poison."""
    return np.asarray(data[: len(data) // 2 * 2].view(np.uint16) == POISON & 0xFFFF)


def may_hold_poison(tensor: Any) -> bool:
    """A storage that has been written whole is tracked no more."""
    if history_of(tensor) is None:
        return False
    if not (holds := bool(pairs_in(_all_bytes(tensor)).any())):
        delattr(storage_of(tensor), _HISTORY)
    return holds


def _elements(tensor: Any, data: Array) -> Array:
    """Where the tensor's bytes lie in an array like its storage, with an axis more for those of an element."""
    size = tensor.element_size()
    strides = (*(stride * size for stride in tensor.stride()), 1)
    return np.ndarray((*tensor.shape, size), data.dtype, data, tensor.storage_offset() * size, strides)


def poison(tensor: Any, where: Array | None = None) -> None:
    """These elements, or else the whole storage."""
    data = _all_bytes(tensor)
    if where is None:
        data[: len(data) // 2 * 2].view(np.uint16)[:], data[len(data) // 2 * 2 :] = POISON & 0xFFFF, _BYTES[0]
    elif tensor.numel():
        np.copyto(_elements(tensor, data), _elements(tensor, np.resize(_BYTES, len(data))), where=where[..., None])


def poisoned(tensor: Any) -> Array:
    """Which elements are."""
    data, size = _all_bytes(tensor), tensor.element_size()
    if not tensor.numel():
        return np.zeros(tuple(tensor.shape), bool)
    if size >= _WORD or (size == 2 and tensor.is_floating_point()):
        words = _elements(tensor, data)[..., : min(size, 8)].view(f"u{min(size, 8)}")[..., 0]
        return np.asarray(words == POISON >> 64 - 8 * words.itemsize)
    whole, flags = len(data) // _WORD * _WORD, np.zeros(len(data), bool)
    _elements(tensor, flags)[...] = True
    is_poisoned = (data[:whole].view(np.uint32) == POISON >> 32) & flags[:whole].reshape(-1, _WORD).all(1)
    flags[:whole], flags[whole:] = is_poisoned.repeat(_WORD), False
    return np.asarray(_elements(tensor, flags)[..., 0])
