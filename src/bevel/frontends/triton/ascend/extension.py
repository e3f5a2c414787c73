"""What `triton.language.extra.cann.extension` has for cores, pipes and hints."""

from __future__ import annotations

import enum
from typing import Any

import triton.language as tl

from bevel.frontends.triton.ascend import cores
from bevel.frontends.triton.ascend.buffers import buffer
from bevel.frontends.triton.ascend.calls import builtin, emit, expect, plain, refusal
from bevel.frontends.triton.ascend.tiles import extract_slice

ENUMS = {
    name: enum.Enum(name, members)
    for name, members in {
        "CORE": "VECTOR CUBE CUBE_OR_VECTOR CUBE_AND_VECTOR",
        "MODE": "SIMD SIMT MIX",
        "PIPE": "PIPE_S PIPE_V PIPE_M PIPE_MTE1 PIPE_MTE2 PIPE_MTE3 PIPE_ALL PIPE_FIX",
        "FixpipeDMAMode": "NZ2DN NZ2ND NZ2NZ",
        "FixpipeDualDstMode": "NO_DUAL COLUMN_SPLIT ROW_SPLIT",
        "SYNC_IN_VF": "VV_ALL VST_VLD VLD_VST VST_VST VS_ALL VST_LD VLD_ST VST_ST SV_ALL ST_VLD LD_VST ST_VST",
    }.items()
}
# These hints change a result.
_NOT_HINTS = {
    "overflow_mode": "pass `overflow_mode` to the cast",
    "bitwise_mask": "unpack the bits with shifts",
    **dict.fromkeys(("saturate_src_unsigned", "saturate_dst_unsigned"), "pass `overflow_mode` to the cast"),
}


class parallel:
    """A `tl.range` whose iterations may be shared between the vector cores. The code generator reads it as one."""


class scope:
    """Says which core should run a block. Bevel chooses that itself."""

    def __init__(self, core_mode: Any = None, **hints: object) -> None:
        expect(plain(core_mode) in (None, "cube", "vector"), "`core_mode` is `cube` or `vector`")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


@builtin
def compile_hint(ptr: Any, hint_name: Any, hint_val: Any = None, _semantic: Any = None) -> None:
    if (hint := _NOT_HINTS.get(plain(hint_name))) and plain(hint_val) != "trunc":
        raise refusal(f"Bevel cannot obey the hint `{plain(hint_name)}`, which changes a result", hint)


@builtin
def multibuffer(src: Any, size: Any, _semantic: Any = None) -> None:
    """AutoSchedule chooses how many versions a buffer has."""
    expect(type(plain(size)) is int and plain(size) > 0, "the number of versions must be a positive constant")


@builtin
def sub_vec_id(_semantic: Any = None) -> Any:
    return _semantic.cast(emit(_semantic, "mark", result=tl.int32, text=cores.SUB_CORE), tl.int64)


@builtin
def sub_vec_num(_semantic: Any = None) -> Any:
    return tl.constexpr(2)


def _flag(semantic: Any, verb: str, sender: Any, receiver: Any, event_id: Any) -> None:
    expect({plain(sender), plain(receiver)} == {"cube", "vector"}, "a flag goes between `cube` and `vector`")
    if isinstance(event_id, tl.tensor):
        emit(
            semantic, "refuse", what="a flag whose id is not a constant", hint="unroll the loop with `tl.static_range`"
        )
    else:
        expect(plain(event_id) in range(16), "a flag's id is from 0 to 15")
        emit(semantic, "mark", result=tl.int32, text=f"{verb}{plain(sender)} {plain(event_id)}")


@builtin
def sync_block_set(
    sender: Any, receiver: Any, event_id: Any, sender_pipe: Any = None, receiver_pipe: Any = None, _semantic: Any = None
) -> None:
    _flag(_semantic, cores.SET, sender, receiver, event_id)


@builtin
def sync_block_wait(
    sender: Any, receiver: Any, event_id: Any, sender_pipe: Any = None, receiver_pipe: Any = None, _semantic: Any = None
) -> None:
    _flag(_semantic, cores.WAIT, sender, receiver, event_id)


@builtin
def sync_block_all(mode: Any, event_id: Any, _semantic: Any = None) -> None:
    """The two vector cores of a program go in lockstep, so they need no barrier."""
    modes = "all_cube", "all_vector", "all", "all_sub_vector"
    expect(plain(mode) in modes, f"the mode is one of {', '.join(modes)}")
    if plain(mode) != "all_sub_vector":
        emit(_semantic, "refuse", what="`sync_block_all`, a barrier between programs", hint="launch two kernels")


@builtin
def debug_barrier(sync_mode: Any, _semantic: Any = None) -> None:
    tl.debug_barrier(_semantic=_semantic)


@builtin
def copy(src: Any, dst: Any, _semantic: Any = None) -> None:
    expect(isinstance(src, buffer) and isinstance(dst, buffer), "a copy goes from one buffer to another")
    dst.write(_semantic, src.to_tensor(_semantic=_semantic))


@builtin
def fixpipe(src: Any, dst: Any, dma_mode: Any = None, dual_dst_mode: Any = None, _semantic: Any = None) -> None:
    expect(isinstance(src, tl.tensor) and isinstance(dst, buffer), "`fixpipe` goes from a tile to a buffer")
    layout, split = (getattr(plain(mode), "name", None) for mode in (dma_mode, dual_dst_mode))
    if layout == "NZ2NZ":
        emit(_semantic, "refuse", what="a `fixpipe` to the layout NZ", hint="use `NZ2ND`")
        return
    tile = _semantic.permute(src, (1, 0)) if layout == "NZ2DN" else src
    if split in ("ROW_SPLIT", "COLUMN_SPLIT"):
        axis, sizes = int(split == "COLUMN_SPLIT"), plain(dst.shape)
        first = _semantic.mul(sub_vec_id(_semantic=_semantic), sizes[axis], False)
        tile = extract_slice(tile, [0, first] if axis else [first, 0], sizes, (1, 1), _semantic=_semantic)
    dst.write(_semantic, _semantic.cast(tile, dst.dtype))
