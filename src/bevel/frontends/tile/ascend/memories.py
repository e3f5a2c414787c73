"""Buffers in the memories of an AI core. A target is free to keep them elsewhere."""

from __future__ import annotations

from typing import Any

from bevel.frontends.tile.ascend.cores import L0A, L0B, L0C, L1, SS, UB, core
from bevel.frontends.tile.ascend.lowering.sub_cores import CUBE_MEMORY
from bevel.frontends.tile.operations import declarations
from bevel.frontends.tile.operations.keywords import checked
from bevel.frontends.tile.values import scalars
from bevel.frontends.tile.values.buffers import Buffer, Variable
from bevel.frontends.tile.values.registers import or_register_type
from bevel.frontends.tile.values.tracing import fault

MEMORIES = {"shared": UB, "shared.l1": L1, "shared.l0a": L0A, "shared.l0b": L0B, "shared.l0c": L0C, "shared.ss": SS}


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Buffer:
    """A buffer in UB, unless `scope` names another memory. Each vector core has its own UB."""
    if (memory := MEMORIES.get(scope.removesuffix(".dyn"))) is None:
        raise fault("bad-argument", f"there is no memory `{scope}`", f"choose among {', '.join(MEMORIES)}")
    kernel = core(f"a buffer in {memory}")
    if memory == UB:
        return declarations.allocate(shape, dtype, "shared")
    buffer = declarations.allocate(shape, dtype, "fragment" if memory == L0C else "shared", **{CUBE_MEMORY: memory})
    kernel.cube_buffers[buffer.storage] = memory
    return buffer


def alloc_l1(shape: Any, dtype: Any, scope: str = "shared.l1") -> Buffer:
    return alloc_shared(shape, dtype, scope)


def alloc_l0a(shape: Any, dtype: Any, scope: str = "shared.l0a") -> Buffer:
    return alloc_shared(shape, dtype, scope)


def alloc_l0b(shape: Any, dtype: Any, scope: str = "shared.l0b") -> Buffer:
    return alloc_shared(shape, dtype, scope)


def alloc_l0c(shape: Any, dtype: Any, scope: str = "shared.l0c", layout: bool = True) -> Buffer:
    return alloc_shared(shape, dtype, scope)


def alloc_ss(shape: Any, dtype: Any = "uint32") -> Buffer:
    """Scalars that the cube core and both vector cores share."""
    if (type := scalars.dtype(dtype)) not in ("uint32", "uint64"):
        raise fault("bad-type", f"`T.alloc_ss` holds uint32 or uint64, not {type}")
    return alloc_shared(shape, type, "shared.ss")


@checked("`T.alloc_var`")
def alloc_var(dtype: Any, *args: Any, scope: str = "local.var", init: Any = None) -> Variable:
    """As the common one, and of a register's type too, such as "float32x64"."""
    return declarations.alloc_var(or_register_type(dtype), *args, scope=scope, init=init)


@checked("`T.alloc_local`")
def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Buffer:
    return declarations.alloc_local(shape, or_register_type(dtype), scope)
