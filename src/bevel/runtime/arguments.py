"""Checks a launch's arguments, and packs them into the block that `make_packed_api` describes."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from bevel.errors import BevelError, calling_line
from bevel.ir import numerics
from bevel.ir.interpreter import Launch
from bevel.ir.nodes import Kernel
from bevel.ir.types import I1, Array, DType
from bevel.passes.host import pointer_slots
from bevel.runtime.gpu import has_gpu

ANYWHERE = (0, 2**63 - 1)  # the storage of a bare address: it may overlap anything
_QUICK_INTEGERS = {8: "b7x", 16: "h6x", 32: "i4x", 64: "q"}  # `struct` checks the range for us


class Placed(NamedTuple):
    """All that a launch knows of a tensor: its address, and the bounds of its storage."""

    address: int
    start: int
    end: int


class Packer:
    """`device` is where tensors must be: `cpu`, `cuda`, or `any`."""

    def __init__(self, signature: Sequence[DType], names: Sequence[str], device: str = "cpu") -> None:
        self.signature, self.names, self.device = signature, names, device
        wide = ["3q" if t.is_pointer else "d" if t.is_float else "q" for t in signature]
        narrow = [_QUICK_INTEGERS.get(t.bits, "q") if t.is_int else each for t, each in zip(signature, wide)]
        self._layout = struct.Struct("<3q" + "".join(wide))
        self.pack_slots = struct.Struct("<3q" + "".join(narrow)).pack
        self.pack, self.slots = self._compile_quick_path(), self._layout.unpack

    def _fields_as_python(self, bounded: Container[int]) -> tuple[list[str], str]:
        """Tests that the pointers among `a0`, `a1`... are PyTorch tensors in the right place, and then the slots."""
        tests, fields = [], ["x", "y", "z"]
        for k, dtype in enumerate(self.signature):
            if dtype.is_pointer:
                tests.append(f"a{k}.is_{'cuda' if self.device == 'cuda' else 'cpu'}")
                storage = f"first := (storage := a{k}.untyped_storage()).data_ptr(), first + storage.nbytes()"
                fields.append(f"a{k}.data_ptr(), {storage}" if k in bounded else f"a{k}.data_ptr() or None, 0, 0")
            else:
                fields.append(f"a{k}")
        return tests, ", ".join(fields)

    def as_python(self, bounded: Container[int]) -> str:
        """A test that sets `s` to the slots, for `pack_slots`. One of them fails or raises on all but plain arguments.

        Only the pointers at the positions `bounded` get the bounds of their storage, which are slow to ask for.
        """
        tests, fields = self._fields_as_python(bounded)
        types = ("float" if t.is_float else "bool" if t is I1 else t.is_int and "int" for t in self.signature)
        tests += [f"type(a{k}) is {name}" for k, name in enumerate(types) if name]
        return " and ".join([*tests, f"(s := ({fields}))"])

    def _compile_quick_path(self) -> Callable[[int, int, int, Sequence[Any]], bytes]:
        """Straight-line code for PyTorch tensors and plain numbers. Anything else, or amiss, takes `checked`."""
        tests, fields = self._fields_as_python(range(len(self.signature)))
        code = f"""
def pack(x, y, z, args):
    try:
        [{", ".join(f"a{k}" for k in range(len(self.signature)))}] = args
        if {" and ".join(tests) or True}:
            return quick({fields})
    except Exception:
        pass
    return checked(x, y, z, args)
"""
        scope: dict[str, Any] = {"__name__": __name__, "quick": self.pack_slots, "checked": self.checked}
        exec(code, scope)
        pack: Callable[[int, int, int, Sequence[Any]], bytes] = scope["pack"]
        return pack

    def checked(self, x: int, y: int, z: int, args: Sequence[Any]) -> bytes:
        return self._layout.pack(x, y, z, *(field for fields in self._fields(args) for field in fields))

    def for_interpreter(self, x: int, y: int, z: int, args: Sequence[Any]) -> Launch:
        fields = self._fields(args)
        values = [numerics.from_number(first, dtype) for (first, *_), dtype in zip(fields, self.signature)]
        return Launch(values, (x, y, z), {k: (field[1], field[2]) for k, field in enumerate(fields) if len(field) > 1})

    def _fields(self, args: Sequence[Any]) -> list[tuple[Any, ...]]:
        if len(args) != len(self.signature):
            message = f"the kernel takes {len(self.signature)} run-time arguments, but the launch gave {len(args)}"
            raise BevelError("bad-argument", message, calling_line(), f"it takes: {', '.join(self.names)}")
        return [
            _pointer(name, value, self.device) if dtype.is_pointer else (_scalar(name, value, dtype),)
            for name, value, dtype in zip(self.names, args, self.signature)
        ]


def packed_launch(kernel: Kernel, grid: tuple[int, int, int], block: Array, slots: Sequence[Any]) -> Launch:
    """For the interpreter, of a kernel that takes one block of arguments."""
    start, storage = block.ctypes.data, {slot: (slots[slot + 1], slots[slot + 2]) for slot in pointer_slots(kernel)}
    return Launch([np.array(start)], grid, {0: (start, start + block.nbytes), **storage})


def refuse(name: str, problem: str, hint: str | None = None) -> BevelError:
    return BevelError("bad-argument", f"the argument `{name}` {problem}", calling_line(), hint)


def check_array(name: str, array: Array, is_written: bool) -> None:
    if is_written and not array.flags.writeable:
        raise refuse(name, "is read-only, but the kernel writes it", "pass a copy")
    if not array.flags.aligned:
        raise refuse(name, f"is not aligned to its {array.itemsize}-byte elements", "pass a copy")


def _is_pinned(tensor: Any) -> bool:
    """A GPU can reach such memory of the host's."""
    return has_gpu() and hasattr(tensor, "is_pinned") and tensor.is_pinned()


def is_host_only(value: Any) -> bool:
    """Whether this is a tensor that no GPU can reach. A bare address may be either's."""
    tensor = value if isinstance(value, np.ndarray) or hasattr(value, "is_cpu") else getattr(value, "base", None)
    return isinstance(tensor, np.ndarray) or (getattr(tensor, "is_cpu", False) and not _is_pinned(tensor))


def storage_of(name: str, value: Any) -> tuple[int, int]:
    return _pointer(name, value)[1:]


def placed(names: Sequence[str], args: Sequence[Any], device: str) -> list[Any]:
    """The arguments as another process can pack them."""
    return [Placed(*_pointer(name, x, device)) if hasattr(x, "data_ptr") else x for name, x in zip(names, args)]


def _pointer(name: str, value: Any, device: str = "cpu") -> tuple[int, int, int]:
    """The address, and the bounds of the allocation that it lies in."""
    if isinstance(value, Placed):
        return value
    if device == "cuda" and isinstance(value, np.ndarray):
        raise refuse(name, "is on the CPU, but this launch runs on a GPU", "move it with `.cuda()`")
    if isinstance(value, np.ndarray):
        owner = value
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        return (value.ctypes.data, *np.lib.array_utils.byte_bounds(owner))
    if value is None or (isinstance(value, int) and 0 <= value <= ANYWHERE[1]):
        return (value or 0, *ANYWHERE)
    if not hasattr(value, "data_ptr"):
        raise refuse(name, f"must be a tensor, not {type(value).__name__}", "pass a tensor, or an address")
    # `triton.reinterpret` and its like wrap a tensor as `base`.
    tensor = value if hasattr(value, "untyped_storage") else getattr(value, "base", value)
    if not getattr(tensor, "is_cpu", True) and device == "cpu":
        hint = "move it with `.cpu()`, or use `bevel run --target cpu`, under which `cuda` means the CPU"
        raise refuse(name, f"is on the device `{tensor.device}`, but this target runs on the CPU", hint)
    if device == "cuda" and not getattr(tensor, "is_cuda", True) and not _is_pinned(tensor):
        raise refuse(
            name, f"is on the device `{tensor.device}`, but this launch runs on a GPU", "move it with `.cuda()`"
        )
    try:
        if not hasattr(tensor, "untyped_storage"):
            return (operator.index(value.data_ptr()), *ANYWHERE)
        storage = tensor.untyped_storage()
        return value.data_ptr(), storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    except (RuntimeError, TypeError) as error:
        raise refuse(name, f"has no memory to point at ({error})", "pass a dense tensor with data") from None


def _scalar(name: str, value: Any, dtype: DType) -> float:
    try:
        number = float(value) if dtype.is_float else bool(value) if dtype is I1 else operator.index(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise refuse(
            name, f"must be a number of type {dtype}, not {type(value).__name__}", "check its position"
        ) from None
    if dtype.is_float:
        return number
    if not dtype.limits[0] <= number < 1 << dtype.bits:  # signed or unsigned
        raise refuse(name, f"is {number}, which does not fit {dtype}", "compile the kernel for a wider type")
    return number - (1 << 64) if number >= 1 << 63 else number
