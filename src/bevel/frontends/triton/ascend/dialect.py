"""Turns the dialect on, and gives the members of the modules that Triton-Ascend adds to Triton."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import triton
import triton.language as tl
from triton import _utils
from triton._C.libtriton import ir
from triton.compiler import code_generator, errors
from triton.language import core

from bevel.errors import BevelError
from bevel.frontends.triton.ascend import buffers, extension, launching, libdevice, tiles, windows
from bevel.frontends.triton.ascend.calls import refused
from bevel.frontends.triton.ascend.generator import Generator
from bevel.frontends.triton.ascend_mode import MODE


def _members(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


_ON_TENSORS = {
    **_members(tiles, "extract_slice insert_slice get_element"),
    **_members(windows, "gather_out_to_ub scatter_ub_to_out index_put index_select_simd"),
    **_members(libdevice, "atan2 isfinited finitef"),
}
# Its earlier releases had these in `tl`.
_IN_TL = _ON_TENSORS | _members(
    extension, "parallel compile_hint multibuffer sync_block_set sync_block_wait sync_block_all"
)
EXTENSION = {
    **_IN_TL,
    **_members(tiles, "sort flip cast"),
    **_members(extension, "scope sub_vec_id sub_vec_num debug_barrier copy fixpipe"),
    **extension.ENUMS,
    "copy_from_ub_to_l1": extension.copy,
    "ascend_address_space": buffers.address_space,
    "semantic": types.SimpleNamespace(create_address_space=lambda space, builder: space),  # a hook for `ast_to_ttir`
    "custom": refused("al.custom", "write the op in Triton"),
}
BUFFER_LANGUAGE = _members(buffers, "alloc to_buffer to_tensor subview buffer address_space")
for _kind in (x for x in (*EXTENSION.values(), *BUFFER_LANGUAGE.values()) if isinstance(x, type)):
    _kind.__module__ = "triton.language.extra.cann.extension"  # a kernel may name only classes of Triton's


def _around(owner: Any, name: str, wrapper: Callable[..., Any]) -> tuple[Any, str, Any]:
    own = getattr(owner, name)
    return owner, name, functools.wraps(own)(lambda *args, **kwargs: wrapper(own, *args, **kwargs))


def _changes() -> Iterator[tuple[Any, str, Any]]:
    # MLIR's verifier insists on powers of two. The reader checks each op's types for itself.
    yield from ((_utils, "is_power_of_two", lambda n: n > 0), (ir.OpState, "verify", lambda op: True))
    yield code_generator, "CodeGenerator", Generator
    yield from ((owner, name, x) for name, x in _IN_TL.items() for owner in (tl, core))
    yield from ((tl.tensor, name, x) for name, x in _ON_TENSORS.items())
    yield from ((owner, "tanh", libdevice.tanh) for owner in (tl, tl.math))
    yield errors, "MLIRCompilationError", BevelError  # what its later stages raise
    yield tl.math, "cdiv", tl.cdiv
    if not hasattr(tl, "advance"):
        yield from (
            (owner, name, x) for name, x in _members(windows, "make_block_ptr advance").items() for owner in (tl, core)
        )
    yield _around(triton, "autotune", launching.autotune)
    yield _around(triton.Config, "__init__", launching.make_config)
    yield _around(triton.JITFunction, "_pack_args", launching.pack_arguments)
    yield MODE, "is_on", True


def turn_on() -> contextlib.ExitStack:
    """Closing the result turns it off again."""
    undo = contextlib.ExitStack()
    for owner, name, value in list(_changes()):
        undo.enter_context(mock.patch.object(owner, name, value, create=True))
    return undo
