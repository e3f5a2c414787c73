"""What `check` sees of PyTorch: allocations, addresses that go into tables, and work on unwritten memory.

An elementwise function of unwritten memory gives unwritten memory, so padding that is cut off later is no fault.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from bevel.errors import calling_line
from bevel.frontends.triton import device
from bevel.ir.types import Array
from bevel.tools.check import tables, unwritten
from bevel.tools.check.findings import Finding, Related, Tally
from bevel.tools.standins import tensors as stand_ins
from bevel.tools.standins.internals import DisableTorchFunction, asked_by_torch
from bevel.tools.standins.marks import tensors_in

_LARGEST = 1 << 30  # bytes. To poison more would commit memory that the program may never touch.
Note = Callable[[Tally], None]


class _Use(enum.Enum):
    ALLOCATES = enum.auto()
    LOOKS = enum.auto()  # only at its shape or its place
    MOVES = enum.auto()  # and so does whatever is not known
    INDEXES = enum.auto()  # moves its first operand, as its integer operands say
    CONVERTS = enum.auto()
    MAPS = enum.auto()
    COMPUTES = enum.auto()


_NAMES = {
    _Use.ALLOCATES: "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
    _Use.LOOKS: """get size stride dim numel is_contiguous element_size storage_offset zeros_like ones_like full_like
        rand_like randn_like randint_like new_zeros new_ones new_full new_tensor""",
    _Use.MOVES: "where masked_fill clone fill zero",
    _Use.INDEXES: "getitem index_select gather take take_along_dim",
    _Use.CONVERTS: "to type type_as float double half bfloat16 int long copy",
    _Use.MAPS: "radd rsub rmul rdiv rtruediv rpow iadd isub imul idiv itruediv truediv floordiv mod and or isfinite",
    _Use.COMPUTES: """equal allclose isclose item tolist bool index matmul rmatmul mm bmm mv dot addmm baddbmm einsum
        linear softmax log_softmax cumsum cumprod sort argsort topk norm layer_norm rms_norm normalize cross_entropy
        nll_loss mse_loss cosine_similarity bincount unique conv1d conv2d scaled_dot_product_attention""",
}
_USES = {name: use for use, names in _NAMES.items() for name in names.split()}


@functools.cache
def _use_of(name: str) -> _Use:
    if name in ("__int__", "__float__"):
        return _Use.COMPUTES
    if (stem := name.strip("_").removeprefix("linalg_")) in _USES:
        return _USES[stem]
    packet = getattr(torch.ops.aten, stem, None) if stem else None
    tags = {tag.name for x in getattr(packet, "overloads", tuple)() for tag in getattr(packet, x).tags}
    return _Use.COMPUTES if "reduction" in tags else _Use.MAPS if "pointwise" in tags else _Use.MOVES


def _allocated(tensor: Any, note: Note) -> None:
    if type(tensor) is not torch.Tensor or (storage := unwritten.storage_of(tensor)) is None:
        return
    if storage.nbytes() > _LARGEST:
        note(Tally(gaps={"unwritten memory in allocations of over 1 GiB": set()}))
    elif at := calling_line("torch"):
        unwritten.poison(tensor)
        unwritten.track(tensor).places[at] = "the memory is allocated here"


def _report(dirty: list[tuple[Any, Array]], name: str, note: Note) -> None:
    """A program that never gave this memory to a kernel is PyTorch's business."""
    for tensor, elements in dirty:
        if not ((history := unwritten.history_of(tensor)) and history.stores and (at := calling_line("torch"))):
            continue
        (store, kernel), *others = history.stores.items()
        related = [Related(at, f"`{name}` computes with them here"), *history.related]
        related += [Related(place, "this writes the same tensor") for place, _ in others]
        first = [*map(int, np.unravel_index(elements.argmax(), elements.shape))]
        notes = [f"the first is element {first} of a tensor whose shape is {list(elements.shape)}"]
        message = "PyTorch computes with elements of this output that hold unwritten memory"
        note(Tally.of(Finding("unwritten-memory", store, kernel, message, "", notes, related, int(elements.sum()))))


def _spread(result: Any, masks: list[Array], name: str) -> None:
    with contextlib.suppress(ValueError):  # a form of the function that does not broadcast
        where = np.broadcast_to(functools.reduce(np.logical_or, masks), tuple(result.shape))
        if not result.is_floating_point() and name.strip("_") in ("mul", "and", "bitwise_and"):
            where = where & (result != 0).numpy()
        unwritten.poison(result, where)


def _watch(note: Note, call: Callable[..., Any], func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (use := _use_of(name := getattr(func, "__name__", ""))) is _Use.LOOKS:
        return call(func, args, kwargs)
    is_filled = name == "copy_" or kwargs.get("beta") == 0
    with DisableTorchFunction():
        if name == "data_ptr" and (storage := unwritten.storage_of(args[0])) is not None:
            tables.note_allocation(storage)
        given = args[:1] if use is _Use.CONVERTS and not is_filled else args[is_filled:]
        operands = tensors_in(*given, *(x for key, x in kwargs.items() if key != "out"))
        sources = [x for x in operands if unwritten.history_of(x)] if use is not _Use.ALLOCATES else []
        histories = list(map(unwritten.history_of, sources))
        used = [] if use is _Use.MOVES else [x for x in sources if use is not _Use.INDEXES or x is not args[0]]
        dirty = [(x, unwritten.poisoned(x)) for x in used if unwritten.may_hold_poison(x)]
        dirty = [(x, elements) for x, elements in dirty if elements.any()]
        if use in (_Use.COMPUTES, _Use.INDEXES):  # before the call, which may fail on it
            _report(dirty, name, note)
    result = call(func, args, kwargs)
    with DisableTorchFunction():
        outputs = [x for x in tensors_in(args[0] if name == "__setitem__" else result) if unwritten.storage_of(x)]
        if use is _Use.ALLOCATES and not asked_by_torch() and "out" not in kwargs:
            _allocated(result, note)
        elif use is _Use.MAPS and any(x.dtype is torch.bool for x in outputs):
            _report(dirty, name, note)
        elif use in (_Use.MOVES, _Use.INDEXES) or (dirty and use is not _Use.COMPUTES):
            for output, history in itertools.product(outputs, histories):
                unwritten.track(output, history)
            for output in outputs if dirty and use is not _Use.INDEXES else ():
                _spread(output, [elements for _, elements in dirty], name)
    return result


@contextlib.contextmanager
def watching(note: Note) -> Iterator[None]:
    """With the stand-ins, on every thread and in backward passes too."""
    watch = functools.partial(_watch, note)

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return func(*args, **kwargs or {})
            return watch(lambda func, args, kwargs: func(*args, **kwargs), func, args, kwargs or {})

    stand_ins.watchers.append(watch)
    try:
        with contextlib.nullcontext() if device.stands_in else Mode():
            yield
    finally:
        stand_ins.watchers.remove(watch)
