"""Layouts. That of an on-chip buffer is a hint, since only the kernel sees it. A tensor's says where its data lies."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bevel.frontends.tile.operations.copies import is_same_size
from bevel.frontends.tile.values.bounds import Interval
from bevel.frontends.tile.values.buffers import GLOBAL, Buffer, contiguous_strides
from bevel.frontends.tile.values.scalars import INT32, INT64, Scalar, cast, condition, index, symbol
from bevel.frontends.tile.values.tracing import current, fault, require_trace

MAKERS = tuple(
    f"make_{kind}_layout"
    for kind in (
        "linear",
        "swizzled",
        "wgmma_swizzled",
        "mma_swizzle",
        *(f"{x}_bank_swizzled" for x in ("full", "half", "quarter")),
        *(f"ascend_{x}" for x in ("nz", "compact_nz", "major_k", "major_mn", "l0c", "sf")),
    )
)


class Layout:
    """`forward_fn` maps an element's indices to those of its place in a row-major array that just holds them all."""

    kind: str | None = None  # "x", of one from `make_x_layout`

    def __init__(self, shape: Any, forward_fn: Callable[..., Any] | None = None) -> None:
        self.shape, self.forward_fn = getattr(shape, "shape", shape), forward_fn


def Fragment(
    shape: Any, forward_fn: Any = None, forward_thread_fn: Any = None, replicate: Any = 1, forward_index_fn: Any = None
) -> Layout:
    """Which thread would hold each element."""
    return Layout(shape)


def maker(name: str) -> Callable[..., Layout]:
    """Their options only choose among placements on chip."""

    def make(buffer: Any = None, *args: Any, **kwargs: Any) -> Layout:
        made = Layout(buffer, (lambda *at: at) if name == "make_linear_layout" else None)
        made.kind = name.removeprefix("make_").removesuffix("_layout")
        return made

    return make


def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    """Inside `T.Kernel` it holds for that kernel alone."""
    trace = require_trace("`T.annotate_layout`")
    for buffer, layout in layout_map.items():
        if not isinstance(buffer, Buffer):
            raise fault("not-a-buffer", f"`T.annotate_layout` takes buffers as its keys, not {buffer!r}")
        if buffer.space == GLOBAL:
            if trace.device and buffer.root in trace.device.addressed:
                raise fault("unsupported-op", f"the layout of `{buffer.name}` comes after its first use", "move it up")
            trace.layouts[buffer.root] = buffer, _offset_function(buffer, layout)


def _offset_function(tensor: Buffer, layout: Any) -> Callable[[Sequence[Scalar]], Scalar]:
    function, shape = getattr(layout, "forward_fn", layout), getattr(layout, "shape", tensor.shape)
    is_fit = callable(function) and len(shape) == len(tensor.shape) and all(map(is_same_size, shape, tensor.shape))
    if not is_fit or not all(map(is_same_size, tensor.strides, contiguous_strides(tensor.shape))):
        hint = "give a contiguous tensor a `T.Layout` of its own shape, with a function of the indices"
        raise fault("unsupported-op", f"Bevel cannot place the tensor `{tensor.name}` by this layout", hint)

    def forward(at: Sequence[Any]) -> list[Any]:
        return list(places) if isinstance(places := function(*at), Sequence) else [places]

    trace, anywhere = current(), [symbol(None, INT32) for _ in shape]
    for position, size in zip(anywhere, shape):
        trace.bounds.memo[position.value] = Interval(0, trace.bounds[index(size)].hi - 1)
    reaches = [trace.bounds[index(place)] for place in forward(anywhere)]
    last = forward([size - 1 for size in shape])  # serves for an axis that grows with a run-time size
    extents = [int(reach.hi) + 1 if reach.is_finite else end + 1 for reach, end in zip(reaches, last)]
    needed, held = (math.prod((cast(size, INT64) for size in sizes), start=INT64(1)) for sizes in (extents, shape))
    message = f"the layout of `{tensor.name}` reaches past its elements"
    if any(reach.lo < 0 for reach in reaches) or (fits := needed <= held).known == 0:
        raise fault("shape-mismatch", message, "pad the tensor to a whole number of the layout's tiles")
    if fits.known is None:
        trace.assert_before_launch(condition(fits), message)
    strides = contiguous_strides(extents)
    return lambda at: sum((cast(place, INT64) * stride for place, stride in zip(forward(at), strides)), INT64(0))
