"""How a `vf` function is declared and called, and how it reads the register that it is assigned to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from inspect import Parameter
from typing import Any, TypeVar

from bevel.errors import BevelError
from bevel.frontends.pypto.dtypes import DataType, unsigned
from bevel.frontends.pypto.enums import MergeMode
from bevel.frontends.pypto.tracer.tracing import TRACE, current, fault, unsupported
from bevel.frontends.pypto.vf.operands import MaskReg, RegTensor, make, retyped
from bevel.targets.ascend.scripting.arguments import Call, Form, refusal, resolve

F = TypeVar("F", bound=Call)
FUNCTIONS: dict[str, Call] = {}
_FORMS: dict[str, list[Form]] = {}
_MERGERS = ("add", "max", "min", "full", "move", "move_acc")
_MODE = Parameter("mode", Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=MergeMode | None)
_SPELLINGS = {"mask": "preg", "scaler": "scalar", "alpha": "scalar", "indices": "index", "slope": "src1"}
_SPELLINGS |= {"max_val": "src1", "carry_in": "carry_src", "borrow_in": "carry_src", "borrow_src": "carry_src"}


def form_of(*names: str, merge_mode: bool = False, or_first: tuple[str, ...] = ()) -> Callable[[F], F]:
    """The function first takes the name that it is called by. A name may have several forms.

    With `merge_mode`, a program may pass a `mode` after `preg`. `or_first` is another order for the first parameters.
    """

    def declare(function: F) -> F:
        def run(name: str, mode: MergeMode | None, **given: Any) -> Any:
            return merged(function(name, **given), given["preg"], mode)

        form = Form.of(function)
        if merge_mode:
            form = Form([y for x in form.parameters for y in ([x, _MODE] if x.name == "preg" else [x])], run)
        for name in names:
            FUNCTIONS[name] = functools.partial(_call, name)
            _FORMS.setdefault(name, []).extend([form, form.starting_with(*or_first)] if or_first else [form])
        return function

    return declare


def _call(name: str, /, *args: Any, **named: Any) -> Any:
    if (trace := TRACE.get()) is None or trace.unit is None:
        raise fault("wrong-place", f"`vf.{name}` belongs in a function under `@pl.vector_function`")
    named = {_SPELLINGS.get(key, key): value for key, value in named.items()}  # they vary between releases
    is_declaration = isinstance(named.get("dtype"), DataType) and not any(
        x.name == "dtype" for form in _FORMS[name] for x in form.parameters
    )
    dtype = named.pop("dtype") if is_declaration else None
    run = resolve(f"vf.{name}", _FORMS[name], args, named)
    if name not in _MERGERS and any(x is MergeMode.MERGING for x in (*args, *named.values())):
        raise unsupported(f"`vf.{name}` has no `MergeMode.MERGING`", "compute, and then `vf.select`")
    try:
        return retyped(run(name), dtype) if dtype else run(name)
    except BevelError as error:
        if error.name == "unsupported-dtype":
            error.message = f"`vf.{name}`: {error.message}"
        raise


def accumulator(name: str) -> RegTensor:
    if not isinstance(found := current().destination, RegTensor):
        hint = f"write `x = vf.full(...)` and then `x = vf.{name}(...)`"
        raise refusal(f"`vf.{name}` reads the register that it is assigned to, which holds nothing", hint)
    return found


def chosen(first: MaskReg, x: RegTensor, y: RegTensor) -> RegTensor:
    result: RegTensor = make("Select", x, y.like(x), first, gives=x.dtype)
    return result


def merged(result: RegTensor, preg: MaskReg, mode: MergeMode | None) -> RegTensor:
    """Disabled lanes keep what the destination held, which in a new register is undefined."""
    if mode is not MergeMode.MERGING:
        return result
    if not isinstance(old := current().destination, RegTensor):
        old = make("Undefined", gives=unsigned(1)).viewed(result.dtype)
    return chosen(preg, result, old)
