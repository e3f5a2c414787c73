"""`pl.jit`: traces a kernel for each kind of core that it uses, and launches it."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bevel.driver import launch, targets
from bevel.errors import BevelError, Location, calling_line, internal_error
from bevel.frontends.pypto import tiling_keys
from bevel.frontends.pypto.binding import Binding
from bevel.frontends.pypto.structure import NeedsCube
from bevel.frontends.pypto.system import FIRST_STATE
from bevel.frontends.pypto.tracer.expressions import Evaluator
from bevel.frontends.pypto.tracer.outside import Outside
from bevel.frontends.pypto.tracer.statements import Function, traceable
from bevel.frontends.pypto.tracer.tracing import NOT_A_CONSTANT, TRACE, Trace, fault, unsupported
from bevel.frontends.pypto.vf.functions import VectorFunction
from bevel.frontends.pypto.vf.ordering import with_implied_barriers
from bevel.ir import nodes
from bevel.ir.builder import BoundedBuilder
from bevel.ir.nodes import Region, Value
from bevel.ir.printer import to_text
from bevel.ir.rewrite import without_dead_code
from bevel.ir.types import Type
from bevel.ir.verifier import verify
from bevel.runtime.program import Source
from bevel.targets.ascend.explicit import written_positions
from bevel.targets.ascend.machine import A950
from bevel.targets.ascend.ops import CORES
from bevel.targets.ascend.scripting.arguments import refusal

_MAX_BLOCKS = 128
_ARCHITECTURES = {"a5": A950.name, "a2": "ascend-a2", "a3": "ascend-a2"}
_HINTS = ("name", "timeout", "compile_timeout", "sanitizer")  # options that change no result
_RUNNING_USER_CODE = (Evaluator.__module__, Function.__module__, "bevel.tools.standins")
_NOTES = {  # on the simulator's faults, which speak of Ascend C
    "SetFlag": "in PyPTO, `pl.system.sync_src` and `sync_dst` are the flags, and a group's mutexes order its tiles",
    "PipeBarrier": "in PyPTO, the barriers are `pl.system.bar_mte2` and its like",
    "a cross-core flag": "in PyPTO, those are `pl.system.set_cross_core` and `wait_cross_core`",
    "a tensor in GM": "`pl.set_validshape` shortens a tile at an edge",
}


class _Compiled(NamedTuple):
    launcher: launch.Launcher
    traced_with: Sequence[Outside]

    @property
    def is_current(self) -> bool:
        return all(x.is_unchanged for x in self.traced_with)


class Kernel:
    """`kernel[stream, blocks](...)`. A block is a vector core, a cube core, or a cube core and two vector cores."""

    def __init__(
        self, function: Any, target: str | None, auto_mutex: bool, keys: tiling_keys.Keys, scope: Mapping[str, Any]
    ) -> None:
        self.function, self.target, self.auto_mutex, self.keys = traceable("pl.jit", function), target, auto_mutex, keys
        self.name, self.loc = function.__name__, Location(self.function.scope.file, self.function.definition.lineno)
        try:
            self.signature = inspect.signature(function, eval_str=True, locals=scope)
        except NameError as error:
            raise refusal(f"an annotation of `{self.name}` cannot be read: {error}") from None
        self.compiled: dict[Hashable, _Compiled] = {}
        self.fixes_numbers = False  # once a trace has needed one of them as a constant
        functools.update_wrapper(self, function)

    def __getitem__(self, given: Any) -> Callable[..., None]:
        _, blocks, *keys = given if isinstance(given, tuple) and len(given) > 1 else (None, given)
        if not isinstance(blocks, int | np.integer) or not 1 <= blocks <= _MAX_BLOCKS:
            message = f"a launch is `kernel[stream, blocks]`, with 1 to {_MAX_BLOCKS} blocks, not {given!r}"
            raise BevelError("bad-grid", message, calling_line())
        return functools.partial(self._launch, int(blocks), self.keys.constants(keys))

    def __call__(self, *args: Any, **named: Any) -> None:
        self[1](*args, **named)

    def sources(self, *args: Any, **named: Any) -> list[Source]:
        return [self._prepare(self.keys.constants([]), args, named)[0].source]

    def _check_target(self) -> None:
        """The tools run a program on the CPU target unless they are told otherwise."""
        asked = None if launch.watchers and targets.asked_for() == targets.DEFAULT else targets.asked_for()
        if (target := next((x for x in (asked, self.target) if x not in (None, A950.name)), None)) is None:
            return
        name, where = _first_vector_call(self.function) or ("pl.jit", calling_line())
        message = f"the target {targets.check_name(target)} has no `{name}`: PyPTO Pro runs only on {A950.name}"
        raise BevelError("unsupported-op", message, where, f"use `bevel run --target {A950.name}`")

    def _launch(self, blocks: int, constants: Mapping[str, Any], /, *args: Any, **named: Any) -> None:
        if TRACE.get() is not None:
            raise fault("wrong-place", "a kernel cannot launch a kernel")
        self._check_target()
        launcher, binding = self._prepare(constants, args, named)
        try:
            launcher.launch(blocks, 1, 1, binding.args)
        except BevelError as error:
            said = f"{error.message} {error.hint}"
            error.notes = [*error.notes, *(f"note: {note}" for words, note in _NOTES.items() if words in said)]
            raise

    def _prepare(self, constants: Mapping[str, Any], args: Any, named: Any) -> tuple[launch.Launcher, Binding]:
        binding = Binding(self.name, self.signature, self.function.bound(args, named), self.fixes_numbers)
        key = binding.key and (binding.key, tuple(constants.items()))
        if (found := self.compiled.get(key)) and found.is_current:
            return found.launcher, binding
        try:
            compiled = self._compile(binding, constants)
        except BevelError as error:
            if error.name != NOT_A_CONSTANT or self.fixes_numbers:
                raise
            self.fixes_numbers = True
            return self._prepare(constants, args, named)
        self.compiled.update({key: compiled} if key else {})
        return compiled.launcher, binding

    def _compile(self, binding: Binding, constants: Mapping[str, Any]) -> _Compiled:
        params = tuple(Value(Type(dtype), name) for dtype, name in zip(binding.dtypes, binding.names))
        b, traces, attrs = BoundedBuilder(), list[Trace](), dict[str, Any](chip=A950.name, explicit=A950.name)

        def on(core: str, is_mixed: bool) -> None:
            traces.append(trace := Trace(core, is_mixed, self.auto_mutex, constants, b, dict(FIRST_STATE)))
            _run(trace, lambda: self.function.run(binding.values(params)))

        def on_both(*_: Value) -> None:
            cube = b.region([], lambda: on("cube", True))
            attrs["vector_cores"] = 2 * ("vector" in traces[-1].sections)
            vector = b.region([], lambda: on("vector", True)) if attrs["vector_cores"] else Region([], [])
            b.emit(CORES, regions=[cube, vector])

        try:
            body = b.region(params, lambda *_: on("vector", False))
        except NeedsCube:
            body = b.region(params, on_both)
        kernel = with_implied_barriers(nodes.Kernel(self.name, without_dead_code(body), attrs, loc=self.loc))
        verify(kernel := kernel.with_attrs(written=written_positions(kernel)))
        source = Source(to_text(kernel, True), lambda: kernel, target=A950.name)
        return _Compiled(launch.Launcher(source, binding.names), [x.outside for x in traces])


def _run(trace: Trace, action: Callable[[], object]) -> None:
    """PyPTO compiles this code, so whatever Python objects to is a fault in the kernel."""
    token = TRACE.set(trace)
    try:
        action()
    except NeedsCube:
        raise
    except BevelError as error:
        error.location = trace.loc or error.location
        raise
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        module, message = frame.f_globals.get("__name__", ""), f"{type(error).__name__}: {error}"
        if module.startswith("bevel.") and not module.startswith(_RUNNING_USER_CODE):
            raise internal_error(message, trace.loc) from error
        raise BevelError("bad-kernel", message, trace.loc) from error
    finally:
        TRACE.reset(token)


def _first_vector_call(kernel: Function) -> tuple[str, Location] | None:
    named = (kernel.scope.fetch(x.id) for x in ast.walk(kernel.definition) if isinstance(x, ast.Name))
    for function in (x.function for x in named if isinstance(x, VectorFunction)):
        calls = [
            x for x in ast.walk(function.definition) if getattr(getattr(x, "value", None), "id", "") in ("vf", "Vf")
        ]
        for call in sorted((x for x in calls if isinstance(x, ast.Attribute)), key=lambda x: x.lineno):
            return f"vf.{call.attr}", Location(function.scope.file, call.lineno)
    return None


def inline(fn: object) -> object:
    """Every function that a kernel calls is inlined."""
    traceable("pl.inline", fn)
    return fn


def jit(
    fn: object = None,
    *,
    arch: str | None = None,
    auto_mutex: bool = True,
    tiling_key: type | None = None,
    datatype: Mapping[str, str] | None = None,
    **options: object,
) -> Any:
    for option, value in options.items():
        if value and option not in _HINTS:
            raise unsupported(f"the option `{option}` of `pl.jit` is not supported")
    if arch is not None and arch not in _ARCHITECTURES:
        raise refusal(f"there is no `arch` {arch!r}", "the 950 is `a5`")
    target, keys, scope = (
        _ARCHITECTURES.get(arch or ""),
        tiling_keys.Keys(tiling_key, datatype),
        dict(sys._getframe(1).f_locals),
    )
    decorate = functools.partial(Kernel, target=target, auto_mutex=auto_mutex, keys=keys, scope=scope)
    return decorate if fn is None else decorate(fn)
