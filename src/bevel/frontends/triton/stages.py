"""The stages that `triton.compile` runs, and the way back from what it caches to a kernel's source."""

from __future__ import annotations

import dataclasses
import functools
import re
import types
import warnings
from collections.abc import Callable
from typing import Any

from bevel.driver import settings
from bevel.errors import BevelError, OutOfRoom, calling_line
from bevel.frontends.triton import compat, internals, options, promises
from bevel.frontends.triton.syntax import Module
from bevel.ir.builder import given
from bevel.ir.nodes import Kernel
from bevel.runtime.program import Source

Stage = Callable[[Any, dict[str, Any]], Any]


def for_host(binary_ext: str) -> dict[str, Stage]:
    """Bevel compiles at the first launch, so the "binary" only marks the kernel as Bevel's."""

    def finish(module: Any, metadata: dict[str, Any]) -> bytes:
        _record(module, metadata)
        return b"bevel"

    return {"ttir": lambda module, metadata: module, binary_ext: finish}


def for_gpu(binary_ext: str, capability: int, is_deferred: bool) -> dict[str, Stage]:
    """Programs ask a compiled kernel for its resources before they launch it, so compile its most general variant,
    unless a launch is waiting, as in `deferral`.

    The binary's file must not be called `NAME.cubin`: Inductor would launch that itself, with Triton's convention.
    """
    cubin = b""

    def to_ptx(module: Any, metadata: dict[str, Any]) -> str:
        nonlocal cubin
        _record(module, metadata)
        metadata["bevel_deferred"] = is_deferred
        if is_deferred:
            return ""
        try:
            facts, cubin = compile_ahead(types.SimpleNamespace(**metadata), capability)
        except OutOfRoom as error:  # the launcher raises it, which is where autotuners expect it
            metadata.update(shared=error.required, bevel_overflow=[error.message, error.hint, error.limit])
            return ""
        metadata["shared"] = facts["shared"]
        return str(facts["ptx"])

    last = "bevel.cubin" if binary_ext == "cubin" else binary_ext
    return {"ttir": lambda module, metadata: module, "ptx": to_ptx, last: lambda ptx, metadata: cubin}


def compile_ahead(metadata: Any, capability: int) -> tuple[dict[str, Any], bytes]:
    from bevel.targets.gpu.nvidia import target

    source = _source(metadata.bevel_ttir, metadata)
    chosen = source.adjust(settings.current(is_on_gpu=True).options)
    return target.compile_ahead(source, dataclasses.replace(chosen, arch=f"sm_{capability}"))


def _record(module: Any, metadata: dict[str, Any]) -> None:
    """The TTIR goes into the metadata, which Triton keeps under every setting, and hands to the launcher."""
    name = module.get_entry_func_name()
    options.check_overrides(name)
    metadata.update(name=name, bevel_ttir=str(module), shared=1)  # programs divide by it, to find their occupancy
    metadata["bevel_has_promises"] = promises.were_met()


def source_of(src: Any, metadata: Any) -> Source:
    """Triton's cache may hand back the TTIR of an identical kernel in another file, whose lines would mislead."""
    if not hasattr(metadata, "bevel_ttir"):
        message = f"`{metadata.name}` was compiled by another of Triton's backends"
        hint = "set TRITON_DEFAULT_BACKEND=bevel, or use `bevel run`"
        raise BevelError("bad-argument", message, calling_line(), hint)
    is_current = metadata.ir_override or _is_from(metadata.bevel_ttir, src)
    source = _source(metadata.bevel_ttir if is_current else internals.fresh_ttir(src, metadata), metadata)
    return dataclasses.replace(source, origin=Compiled(src, metadata, source.read))


@dataclasses.dataclass(frozen=True, eq=False)
class Compiled:
    src: Any
    metadata: Any
    read: Callable[[], Kernel]

    @property
    def has_python(self) -> bool:
        """Whether the front end can be run again. Inductor's workers send a kernel without its function."""
        from triton import knobs

        is_overridden = self.metadata.ir_override or knobs.compilation.override
        return getattr(getattr(self.src, "fn", None), "fn", None) is not None and not is_overridden

    def read_for_checks(self) -> Kernel:
        if not (self.metadata.bevel_has_promises and self.has_python):
            return self.read()
        options = {} if self.metadata.debug else {"debug": True, "sanitize_overflow": False}
        with promises.spelled_out(), warnings.catch_warnings(action="ignore"):  # they were given the first time
            return _source(internals.fresh_ttir(self.src, self.metadata, **options), self.metadata).kernel


def _source(ttir: str, metadata: Any) -> Source:
    # The options that Bevel's own passes act on.
    attrs = given(
        threads=32 * metadata.num_warps,
        stages=metadata.num_stages,
        max_registers=metadata.maxnreg,
        cooperative=bool(metadata.launch_cooperative_grid),
        ptxas_options=metadata.ptx_options or None,
    )
    read = functools.partial(_read, ttir, metadata.name, attrs, compat.first_column())  # a worker has no Triton
    disabled = frozenset(() if metadata.multibuffer else ["auto_schedule"])
    return Source(f"{ttir}\n// {attrs}", read, metadata.enable_fp_fusion, disabled, name=metadata.name)


def _read(ttir: str, name: str, attrs: dict[str, Any], first_column: int) -> Kernel:
    from bevel.frontends.triton.reader import read_ttir

    return read_ttir(ttir, f"<TTIR of {name}>", first_column).with_attrs(**attrs)


def _is_from(ttir: str, src: Any) -> bool:
    from triton import knobs

    first_place = re.search(r'^#loc\d* = loc\(".*":\d+:\d+\)$', ttir, re.MULTILINE)
    function = getattr(getattr(src, "fn", None), "fn", None)  # Inductor's workers send a kernel without it
    if first_place is None or function is None or knobs.compilation.override:
        return True
    return Module(first_place[0], "").strings == [function.__code__.co_filename]
