"""Flags, barriers and mutexes, within a core and between cores; the special registers; printing."""

from __future__ import annotations

import functools
import operator
from typing import Any

from bevel.frontends.pypto.calls import Namespace, Operand, in_kernel, integers, issue, outside_functions
from bevel.frontends.pypto.enums import (
    CacheLine,
    CrossCoreSyncMode,
    DcciDst,
    PipeType,
    SaturationFlagMode,
    SyncAllMode,
    SyncCoreType,
)
from bevel.frontends.pypto.tensors import GlobalTensor
from bevel.frontends.pypto.tiles import Tile, require_scalars
from bevel.frontends.pypto.tracer import control
from bevel.frontends.pypto.tracer.expressions import BUILTINS
from bevel.frontends.pypto.tracer.scalars import Int, Scalar, expect, is_float, is_number, negation, scalar, value_of
from bevel.frontends.pypto.tracer.tracing import Key, Trace, fault, unsupported
from bevel.ir.types import F32, I64
from bevel.targets.ascend.ops import FORMAT, PRINTF, SQUEEZED_BYTES
from bevel.targets.ascend.scripting.arguments import Call, refusal

KEEPS_INFINITIES, WRAPS_CASTS, OVERRULES_CASTS = 48, 59, 60  # bits of the control register
_FIRST_CONTROL = 1 << OVERRULES_CASTS | 1 << KEEPS_INFINITIES | 8
_SATURATION_BITS = {"FLOAT": KEEPS_INFINITIES, "FLOAT8": 50, "INT": 53, "CAST": WRAPS_CASTS}
_SIMULATED = 1 << KEEPS_INFINITIES | 1 << WRAPS_CASTS | 1 << OVERRULES_CASTS
_CONTROL: Key = (0, "the control register")
_OVERRULES: Key = (0, "whether the kernel itself has set bit 60")
FIRST_STATE = {_CONTROL: _FIRST_CONTROL, _OVERRULES: False}
_SYNC_ALL_FLAG = 11  # one of those that Ascend C's own `SyncAll` takes


def sync_src(trace: Trace, set_pipe: PipeType, wait_pipe: PipeType, event_id: Int) -> None:
    issue("SetFlag", event_id, mode=[set_pipe.name, wait_pipe.name])


def sync_dst(trace: Trace, set_pipe: PipeType, wait_pipe: PipeType, event_id: Int) -> None:
    issue("WaitFlag", event_id, mode=[set_pipe.name, wait_pipe.name])


def _mutex(name: str) -> Call:
    def call(
        trace: Trace, pipe: PipeType, mutex_id: Int, mode: int = 0, max_mutex_id: int = 2, mutex_ids: object = None
    ) -> None:
        """The last two list the ids that a run-time `mutex_id` may be."""
        if mode:
            raise unsupported(f"a mutex with `mode={mode}` is not supported")
        if isinstance(mutex_id, Scalar):
            listed = list(mutex_ids if isinstance(mutex_ids, list | tuple) else range(max_mutex_id))
            is_listed = functools.reduce(operator.or_, (mutex_id == x for x in listed), False)
            expect(is_listed, "mutex-misused", f"mutex {{}} is not among {listed}", mutex_id, hint="give `mutex_ids`")
        issue(name, mutex_id, mode=[pipe.name])

    return call


def _across(verb: str) -> Call:
    def call(
        trace: Trace, pipe: PipeType, event_id: Int, sync_mode: CrossCoreSyncMode = CrossCoreSyncMode.INTRA_BLOCK
    ) -> None:
        """Only the mode for one partner can follow the scalar pipe."""
        if sync_mode is CrossCoreSyncMode.UNICAST_BLOCK:
            issue(f"CrossCore{verb}OneFlag", event_id, mode=[pipe.name])
        elif sync_mode is CrossCoreSyncMode.INTRA_BLOCK and pipe is PipeType.S:
            for partner in range(2 if trace.core == "cube" else 1):
                issue(f"CrossCore{verb}OneFlag", event_id + 16 * partner, mode=[pipe.name])
        else:
            issue(f"CrossCore{verb}Flag{'On' * (verb == 'Wait')}", event_id, mode=[sync_mode.value, pipe.name])

    return call


def sync_all(
    trace: Trace,
    workspaces: object = None,
    *,
    core_type: SyncCoreType = SyncCoreType.MIX,
    mode: SyncAllMode = SyncAllMode.HARD,
) -> None:
    if mode is SyncAllMode.SOFT or workspaces:
        raise unsupported("`pl.system.sync_all` with `SyncAllMode.SOFT` is not supported", "use `SyncAllMode.HARD`")
    if core_type is not SyncCoreType.AIC_ONLY:
        issue("SyncAll", mode=["true" if core_type is SyncCoreType.AIV_ONLY or not trace.is_mixed else "false"])
    elif trace.core == "cube":
        issue("PipeBarrier", mode=["ALL"])
        issue("CrossCoreSetFlag", _SYNC_ALL_FLAG, mode=[0, "FIX"])
        issue("CrossCoreWaitFlagOn", _SYNC_ALL_FLAG, mode=[0, "S"])


def dcci(
    trace: Trace,
    target: GlobalTensor | Tile,
    offset: object = None,
    *,
    cache_line: CacheLine = CacheLine.ENTIRE_DATA_CACHE,
    dst: DcciDst = DcciDst.AUTO,
) -> None:
    """The scalar unit reaches UB past its cache, so a tile needs nothing."""
    if isinstance(target, GlobalTensor):
        place = Operand(target.element(0 if offset is None else offset), target.dtype.held_as)
        issue("FlushCache", place, mode=[cache_line.name, "CACHELINE_OUT" if dst is DcciDst.AUTO else dst.name])


def set_mm_layout_transform(trace: Trace, *, enabled: bool) -> None:
    issue("SetMMOrder", mode=["RowMajor" if enabled else "ColumnMajor"])


def _plain(name: str, *mode: str) -> Call:
    return lambda trace: issue(name, mode=mode)


def set_vec_mask(trace: Trace, mask_high: Int, mask_low: Int) -> None:
    if any(isinstance(x, int) and not -(2**63) <= x < 2**64 for x in (mask_high, mask_low)):
        raise fault("field-too-large", "a word of `pl.set_vec_mask` must fit 64 bits")
    issue("SetVectorMaskWords", *(scalar(value_of(x, I64)) for x in (mask_high, mask_low)))


def get_spr(trace: Trace) -> Any:
    """The bytes that `vf.squeeze` has kept since `vf.clear_spr`."""
    return scalar(trace.b(SQUEEZED_BYTES))


def _field(start_bit: int, end_bit: int) -> int:
    if not 0 <= start_bit <= end_bit <= 63:
        raise fault("field-too-large", f"the control register has no bits {start_bit} to {end_bit}")
    return (2 << end_bit) - (1 << start_bit)


def get_ctrl_spr(trace: Trace, start_bit: int, end_bit: int) -> int:
    """The register is followed as the kernel is traced, so it cannot depend on a run-time number."""
    return (operator.index(trace.state[_CONTROL]) & _field(start_bit, end_bit)) >> start_bit


def set_ctrl_spr(trace: Trace, start_bit: int, end_bit: int, value: int) -> None:
    field = _field(start_bit, end_bit)
    if not 0 <= value <= field >> start_bit:
        raise fault("field-too-large", f"{value} does not fit bits {start_bit} to {end_bit}")
    wanted = get_ctrl_spr(trace, 0, 63) & ~field | value << start_bit
    if changed := (wanted ^ _FIRST_CONTROL) & ~_SIMULATED:
        message = f"bit {changed.bit_length() - 1} of the control register is not simulated"
        raise unsupported(message, "bits 48, 59 and 60 are")
    trace.state[_CONTROL] = wanted
    if field >> KEEPS_INFINITIES & 1:
        issue("KeepInfinities", wanted >> KEEPS_INFINITIES & 1)
    if field >> OVERRULES_CASTS & 1:
        trace.state[_OVERRULES] = bool(wanted >> OVERRULES_CASTS & 1)


def reset_ctrl_spr(trace: Trace, start_bit: int, end_bit: int) -> None:
    field, overruled = _field(start_bit, end_bit), trace.state[_OVERRULES]
    set_ctrl_spr(trace, start_bit, end_bit, (_FIRST_CONTROL & field) >> start_bit)
    trace.state[_OVERRULES] = False if field >> OVERRULES_CASTS & 1 else overruled


def set_saturation_flag(trace: Trace, mode: SaturationFlagMode, enable: bool) -> None:
    bit = _SATURATION_BITS[mode.name]
    set_ctrl_spr(trace, bit, bit, int(enable == (mode is SaturationFlagMode.INT)))  # the others saturate at 0


def get_saturation_flag(trace: Trace, mode: SaturationFlagMode) -> bool:
    bit = _SATURATION_BITS[mode.name]
    return bool(get_ctrl_spr(trace, bit, bit)) == (mode is SaturationFlagMode.INT)


def cast_saturates(trace: Trace, to_integer: bool, asked: bool | None) -> bool:
    if asked is not None and not trace.state[_OVERRULES]:
        return asked
    bit = WRAPS_CASTS if to_integer else KEEPS_INFINITIES
    return not get_ctrl_spr(trace, bit, bit)


def printf(format_str: str, *args: Any, loc: bool = False) -> None:
    trace, forms = outside_functions("pl.printf"), FORMAT.findall(format_str)
    if "%" in FORMAT.sub("", format_str).replace("%%", ""):
        raise unsupported(f"the format {format_str!r} is not supported", "use %d, %i, %u, %x and %f")
    if len(forms) != len(args) or not all(map(is_number, args)):
        raise refusal(f"the format {format_str!r} takes {len(forms)} numbers")
    if any(is_float(x) and form[-1] != "f" for form, x in zip(forms, args)):
        raise refusal("a float is printed with %f")
    where = f"[{trace.loc.file}:{trace.loc.line}] ".replace("%", "%%") if loc and trace.loc else ""
    values = [value_of(x, F32 if form[-1] == "f" else I64) for form, x in zip(forms, args)]
    trace.b.emit(PRINTF, values, {"text": where + format_str})


def pto_assert(condition: Any, format_str: str | None = None, *args: Any, loc: bool = False) -> None:
    """As on an NPU, it prints, and the kernel goes on."""
    text = f"Assertion failed\n{format_str or ''}".removesuffix("\n") + "\n"
    report = functools.partial(printf, text, *(args if format_str else ()), loc=loc)
    control.branch(outside_functions("pl.pto_assert"), negation(condition), report)


def dump_data(
    trace: Trace,
    data: GlobalTensor | Tile,
    offsets: object = None,
    shapes: object = None,
    *,
    workspace: GlobalTensor | None = None,
    loc: bool = False,
    flag: str | None = None,
) -> None:
    """It drains the pipes, and prints a line for each row."""
    if isinstance(data, Tile) and (data.space, data.layout) != ("Vec", "ND"):
        raise unsupported(f"`pl.dump_data` of a tile in `{data.space}` with the layout {data.layout} is not supported")
    whole = data.valid_shape if isinstance(data, Tile) else data.shape
    starts, extents = integers("`offsets`", offsets or [0] * len(whole)), integers("`shapes`", shapes or whole)
    if not len(starts) == len(extents) == len(whole):
        raise refusal(f"`pl.dump_data` takes {len(whole)} offsets and as many extents here")
    require_scalars(data.dtype)

    def dump(*at: Any) -> None:
        if len(at) < len(starts) - 1:
            trace.b.loop(0, value_of(extents[len(at)], I64), 1, lambda k: dump(*at, starts[len(at)] + scalar(k)))
        elif isinstance(data, Tile):
            issue("DumpTensor", data.operand()._replace(offset=data.position([*at, starts[-1]])), extents[-1])
        else:
            issue("DumpGlobal", Operand(data.element([*at, starts[-1]]), data.dtype.held_as), extents[-1])

    if flag or loc:
        printf((flag or "").replace("%", "%%") + "\n", loc=loc)
    issue("PipeBarrier", mode=["ALL"])
    dump()


def _print(*items: Any, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
    forms = (("%f" if is_float(x) else "%d") if isinstance(x, Scalar) else str(x).replace("%", "%%") for x in items)
    printf(sep.replace("%", "%%").join(forms) + end.replace("%", "%%"), *(x for x in items if isinstance(x, Scalar)))


BUILTINS["print"] = _print
_BARRIERS = {f"bar_{pipe.name.lower()}": _plain("PipeBarrier", pipe.name) for pipe in PipeType if pipe.name != "S"}
_MUTEXES = {"mutex_lock": _mutex("Lock"), "mutex_unlock": _mutex("Unlock")}
_ACROSS = {"set_cross_core": _across("Set"), "wait_cross_core": _across("Wait")}
_IN_SYSTEM = sync_src, sync_dst, sync_all, dcci, set_mm_layout_transform
SYSTEM = Namespace("pl.system", in_kernel("pl.system", *_IN_SYSTEM, **_BARRIERS, **_MUTEXES, **_ACROSS))
MUTEX = Namespace("pl.mutex", in_kernel("pl.mutex", **_MUTEXES))
_STATE = {"set_mask_count": "SetMaskCount", "set_mask_norm": "SetMaskNorm", "reset_mask": "ResetMask", "trap": "Trap"}
CALLS = in_kernel("pl", **{name: _plain(instruction) for name, instruction in _STATE.items()})
CALLS |= in_kernel("pl", dump_data, set_vec_mask, get_spr, get_ctrl_spr, set_ctrl_spr, reset_ctrl_spr)
CALLS |= in_kernel("pl", set_saturation_flag, get_saturation_flag) | {"printf": printf, "pto_assert": pto_assert}
