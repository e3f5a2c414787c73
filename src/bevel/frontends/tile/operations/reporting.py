"""`T.print` and assertions."""

from __future__ import annotations

from typing import Any

from bevel.frontends.tile.operations.loops import Nest
from bevel.frontends.tile.values.buffers import Buffer, Slice, as_slice
from bevel.frontends.tile.values.scalars import Scalar, cast, condition, scalar
from bevel.frontends.tile.values.tracing import device, fault, require_trace
from bevel.ir import ops
from bevel.ir.builder import given


def print_(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """A line for a number, or for each element of a buffer. What all threads agree on is printed once."""
    kernel = device("`T.print`")

    def line(value: Scalar, at: list[Scalar], label: str, extents: tuple[int, ...]) -> None:
        if value.dtype.is_opaque:
            raise fault("bad-type", f"`T.print` cannot show {value.dtype}", "store it to a buffer, and print that")
        attrs = given(text=f" {label}: ", unsigned=value.dtype.is_unsigned, extents=extents)
        kernel.emit(ops.PRINT, [value.value], attrs, program=kernel.ids, lane=[cast(x, "int32").value for x in at])

    if obj is None or isinstance(obj, str):
        kernel.emit(ops.PRINT, (), {"text": msg or obj or ""}, program=kernel.ids)
    elif isinstance(obj, Buffer | Slice):
        window = as_slice(obj, "")
        extents = tuple(extent if isinstance(extent, int) else 1 for extent in window.shape)
        Nest(window.shape).run(lambda at: line(window.at(at).read(), at, msg or window.buffer.name, extents))
    else:
        line(scalar(obj), [], msg or scalar(obj).value.name or "value", ())


def device_assert(condition_: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Outside `T.Kernel` it is tested once per call, before anything runs."""
    trace, holds = require_trace("an assertion"), condition(condition_)
    if trace.device:
        trace.device.emit(ops.ASSERT, [holds], {"text": str(msg)}, program=trace.device.ids)
    else:
        trace.assert_before_launch(holds, str(msg))
