"""Matmuls, and the Fixpipe that takes their results out of L0C."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bevel.frontends.pypto.calls import Operand, in_kernel, issue
from bevel.frontends.pypto.dtypes import FP32, DataType
from bevel.frontends.pypto.enums import AccPhase, ReluPreMode, STPhase
from bevel.frontends.pypto.tiles import Tile, holding
from bevel.frontends.pypto.tracer.scalars import Scalar, converted, expect, is_float, is_number, scalar
from bevel.frontends.pypto.tracer.tracing import Trace, current, fault
from bevel.ir.types import I32, I64
from bevel.targets.ascend.isa.cube import follows_in_order
from bevel.targets.ascend.isa.cube_950 import PLAIN_MODES, SCALING_MODES, SIGNED_RESULT
from bevel.targets.ascend.scripting.arguments import refusal

_FP8 = ("fp8_e4m3fn_t", "fp8_e5m2_t")
_FACTORS = {(x, x) for x in ("half", "bfloat16_t", "float", "int8_t", "hifloat8_t")} | {
    (x, y) for x in _FP8 for y in _FP8
}
_UNIT_FLAGS = {"Partial": 2, "Final": 3}


def _unit_flag(phase: AccPhase | STPhase | None) -> int:
    """With one, the hardware orders the accumulator's accesses, so its mutexes are not taken."""
    return _UNIT_FLAGS.get(phase.name, 0) if phase else 0


def factor(tile: Tile) -> Operand:
    return tile.operand("int8_t" if tile.dtype.size == 1 else None)


def _may_be_small(m: Any, n: Any) -> bool:
    """Then a Mmad could read the accumulator before the last one has written it."""
    return isinstance(m, Scalar) or isinstance(n, Scalar) or not follows_in_order(m, n)


def _multiply(name: str, dst: Tile, lhs: Tile, rhs: Tile, start: Tile | None, phase: AccPhase | None) -> None:
    for tile, space in ((dst, "Acc"), (lhs, "Left"), (rhs, "Right")):
        tile.require(name, space)
    dst.require_core(name)
    types, flag = (lhs.dtype.c_name, rhs.dtype.c_name), _unit_flag(phase)
    if types not in _FACTORS or dst.dtype.c_name != ("int32_t" if types[0] == "int8_t" else "float"):
        raise fault(
            "unsupported-dtype", f"ascend-950 has no `pl.{name}` of {lhs.dtype} and {rhs.dtype} into {dst.dtype}"
        )
    (m, k), n = lhs.valid_shape, rhs.valid_shape[1]
    text = f"`pl.{name}` of [{{}}, {{}}] does not fit a right tile of {list(rhs.shape)}"
    expect(k <= rhs.shape[0], "out-of-range", text, m, k)
    operands, bias = (dst.operand(), factor(lhs), factor(rhs)), start if start and start.space == "Bias" else None
    with holding("M", None if flag else dst, lhs, rhs, bias):
        if start and not bias and current().auto_mutex and dst.mutexes and _may_be_small(m, n):
            issue("PipeBarrier", mode=["M"])
        if bias:
            issue("MmadBias", *operands, bias.operand(), m, n, k, mode=[flag, *types])
        else:
            issue("MmadV2", *operands, m, n, k, start is None, mode=[flag, *types])


def matmul(
    trace: Trace,
    dst_tile: Tile,
    lhs_tile: Tile,
    rhs_tile: Tile,
    bias_tile: Tile | None = None,
    *,
    phase: AccPhase | None = None,
) -> None:
    if bias_tile:
        bias_tile.require("matmul", "Bias")
    _multiply("matmul", dst_tile, lhs_tile, rhs_tile, bias_tile, phase)


def matmul_acc(
    trace: Trace, dst_tile: Tile, acc_tile: Tile, lhs_tile: Tile, rhs_tile: Tile, *, phase: AccPhase | None = None
) -> None:
    acc_tile.require("matmul_acc", "Acc")
    text = "`pl.matmul_acc` into another tile than its accumulator is not supported"
    expect(dst_tile.address == acc_tile.address, "unsupported-op", text, hint="the cube adds in place")
    _multiply("matmul_acc", dst_tile, lhs_tile, rhs_tile, acc_tile, phase)


def _quantisation(source: DataType, target: DataType, scale: Any) -> tuple[str, Any]:
    """The mode, and the word that holds one scale for all. A run-time integer holds the bits of a float32."""
    mode = (PLAIN_MODES if scale is None else SCALING_MODES).get((source.held_as, target.c_name or ""))
    if mode is None:
        how = "without a `scale`" if scale is None else "with a `scale`"
        raise fault("unsupported-dtype", f"an accumulator of {source} cannot leave L0C as {target} {how}")
    if isinstance(scale, Tile):
        scale.require("store", "Scaling")
        issue("SetFixPipeConfig", scale.operand("uint64_t"))
        return f"V{mode}", 0
    if scale is None:
        return mode, 0
    if not is_number(scale):
        raise refusal("`scale` must be a number, or a tile in `Scaling`")
    if is_float(scale) or not isinstance(scale, Scalar):
        scale = converted(scalar(current().b.bitcast(FP32.element_value(scale), I32)), I64) & 0xFFFFFFFF
    return mode, scale | SIGNED_RESULT * (target.c_name == "int8_t")


def drain(
    instruction: str,
    target: Operand,
    dtype: DataType,
    source: Tile,
    shape: Sequence[Any],
    relu: ReluPreMode | None,
    scale: object,
    phase: STPhase | None = None,
    more_modes: Sequence[object] = (),
) -> None:
    """`shape` is the columns, the rows, and the strides of the source and of the target."""
    flag, (mode, word) = _unit_flag(phase), _quantisation(source.dtype, dtype, scale)
    with holding("FIX", None if flag else source, scale if isinstance(scale, Tile) else None):
        modes = [mode, str(bool(relu)).lower(), flag, *more_modes]
        issue(instruction, target, source.operand(), *shape, word, mode=modes)


CALLS = in_kernel("pl", matmul, matmul_acc)
