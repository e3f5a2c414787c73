"""Hopper's instructions as C++ with inline PTX."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bevel.ir.nodes import Op, OpDef
from bevel.ir.types import BF16, F8E4M3, F8E5M2, F16, F32, I8
from bevel.targets.gpu.machine import MMA_DEPTH_BYTES
from bevel.targets.gpu.nvidia.emit.instructions import numbered, volatile
from bevel.targets.gpu.nvidia.sm90.ops import (
    BULK_LOAD,
    BULK_STORE,
    BULK_WAIT,
    MBARRIER_ARRIVE,
    MBARRIER_EXPECT,
    MBARRIER_INIT,
    MBARRIER_WAIT,
    PASS_TURN,
    PROXY_FENCE,
    TAKE_TURN,
    WGMMA,
    WGMMA_COMMIT,
    WGMMA_START,
    WGMMA_WAIT,
)
from bevel.targets.gpu.ops import is_shared

_SWIZZLES = {128: 1, 64: 2, 32: 3}  # as a descriptor numbers them
_TYPES = {F16: "f16", BF16: "bf16", F32: "tf32", I8: "s8", F8E4M3: "e4m3", F8E5M2: "e5m2"}
# Three warp groups start with 168 registers a thread. The producer's gives the others what it can spare.
GIVE_REGISTERS, TAKE_REGISTERS = (
    volatile(f"setmaxnreg.{x}.sync.aligned.u32 {n};") for x, n in (("dec", 40), ("inc", 232))
)
# One thread of a warp. ptxas knows that no other follows it, and so wraps no bulk copy in a loop over the lanes.
ELECT = """INLINE bool is_elected_in(u32 warp) {
  if (__shfl_sync(~0u, threadIdx.x / 32, 0) != warp) return false;
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}
"""
PUBLISH_BARRIERS = volatile("fence.mbarrier_init.release.cluster;")
MEET_PARTNER = volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;")


def _place(buffer: str, offset: str) -> str:
    return f'"r"(shared_address({buffer} + {offset}))'


def _descriptor(buffer: str, offset: str, form: Sequence[int]) -> str:
    panel, between_panels, _, along = form
    low = f"((shared_address({buffer} + {offset}) & 0x3ffff) >> 4) + {(between_panels << 16 | along) >> 4:#x}"
    return f'"l"(descriptor({low}, {8 * panel >> 4 | _SWIZZLES[panel] << 30:#x}))'


def _wgmma(op: Op, args: Sequence[str]) -> str:
    attrs, sums, right, left = op.attrs, op.args[0].dtype, op.args[1].dtype, op.args[3].dtype
    rows = attrs["first"], attrs["second"]
    places = [row + block + pair for block in range(0, attrs["columns"] // 4, 2) for row in rows for pair in (0, 1)]
    constraint = ("=" if "clears" in attrs else "+") + ("f" if sums is F32 else "r")
    if "left" in attrs:
        inputs, first = [_descriptor(args[3], args[4], attrs["left"])], f"%{len(places)}"
    else:
        inputs, first = [f'"r"({args[3]}.w[{k}])' for k in range(4)], numbered(len(places), 4)
    signs = [1, 1] * (sums is F32)
    transposes = [attrs[side][2] for side in ("left", "right") if side in attrs and right.size == 2]
    operands = [numbered(0, len(places)), first, f"%{len(places) + len(inputs)}", int("clears" not in attrs)]
    shape = f"m64n{attrs['columns']}k{MMA_DEPTH_BYTES // right.size}"
    name = f"wgmma.mma_async.sync.aligned.{shape}.{'f32' if sums is F32 else 's32'}.{_TYPES[left]}.{_TYPES[right]}"
    return volatile(
        f"{name} {', '.join(map(str, operands + signs + transposes))};",
        ", ".join([*inputs, _descriptor(args[1], args[2], attrs["right"])]),
        ", ".join(f'"{constraint}"({args[0]}[{place}])' for place in places),
    )


def _pins(op: Op, args: Sequence[str]) -> str:
    return "".join(f"pin({name}{'' if x.type.scope else '.w'}); " for x, name in zip(op.args, args) if not is_shared(x))


def _wgmma_wait(op: Op, args: Sequence[str]) -> str:
    wait = volatile(f"wgmma.wait_group.sync.aligned {op.attrs['pending']};")
    return f"{wait} {_pins(op, args)}".rstrip()


def _mbarrier_wait(op: Op, args: Sequence[str]) -> str:
    test = "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
    return volatile(f"{{ .reg .pred done; again: {test} @!done bra again; }}", f'{_place(*args[:2])}, "r"({args[2]})')


def _mbarrier_arrive(op: Op, args: Sequence[str]) -> str:
    if "in_both" in op.attrs:
        there = "mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there];"
        arrive = volatile(f"{{ .reg .b32 there; {there} }}", f'{_place(*args[:2])}, "r"(threadIdx.x % 32)')
        return f"__syncwarp(); if (threadIdx.x % 32 < 2) {arrive}"
    arrive = "{ .reg .pred first; elect.sync _|first, -1; @first mbarrier.arrive.shared::cta.b64 _, [%0]; }"
    return "__syncwarp(); " + volatile(arrive, _place(*args[:2]))


def _bulk(op: Op, args: Sequence[str]) -> str:
    inputs = [_place(*args[:2]), f'"l"(maps.words[{op.attrs["map"]}])', *(f'"r"({x})' for x in args[2:6])]
    source = f"[%1, {numbered(2, 4)}]"
    if op.kind is BULK_STORE:
        text = f"global.shared::cta.tile.bulk_group {source}, [%0]; cp.async.bulk.commit_group;"
    else:
        form, blocks = (".multicast::cluster", ", 3") if "multicast" in op.attrs else ("", "")
        text = f"shared::cluster.global.tile.mbarrier::complete_tx::bytes{form} [%0], {source}, [%6]{blocks};"
        inputs.append(_place(*args[6:]))
    return volatile(f"cp.async.bulk.tensor.4d.{text}", ", ".join(inputs))


STATEMENTS: dict[OpDef, Callable[[Op, Sequence[str]], str]] = {
    WGMMA: _wgmma,
    WGMMA_START: lambda op, args: _pins(op, args) + volatile("wgmma.fence.sync.aligned;"),
    WGMMA_COMMIT: lambda op, args: volatile("wgmma.commit_group.sync.aligned;"),
    WGMMA_WAIT: _wgmma_wait,
    PROXY_FENCE: lambda op, args: volatile("fence.proxy.async.shared::cta;"),
    MBARRIER_INIT: lambda op, args: volatile(
        f"mbarrier.init.shared::cta.b64 [%0], {op.attrs['count']};", _place(*args)
    ),
    MBARRIER_EXPECT: lambda op, args: volatile(
        f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], {op.attrs['bytes']};", _place(*args)
    ),
    MBARRIER_WAIT: _mbarrier_wait,
    MBARRIER_ARRIVE: _mbarrier_arrive,
    TAKE_TURN: lambda op, args: volatile("bar.sync %0, 256;", '"r"(2 + warp_group)'),
    PASS_TURN: lambda op, args: volatile("bar.arrive %0, 256;", '"r"(3 - warp_group)'),
    BULK_LOAD: _bulk,
    BULK_STORE: _bulk,
    BULK_WAIT: lambda op, args: volatile(f"cp.async.bulk.wait_group{'.read' * ('reads_only' in op.attrs)} 0;"),
}
