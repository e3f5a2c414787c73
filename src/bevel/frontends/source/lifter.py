"""Walks the syntax of one jit function, and of the helpers that it calls."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bevel.frontends.source import control, dtypes
from bevel.frontends.source.control import Carry, Variables
from bevel.frontends.source.functions import Functions, JitFunction, assigned_names
from bevel.frontends.source.language import Language
from bevel.frontends.source.names import LANGUAGE
from bevel.frontends.source.operators import Assumption, Removable
from bevel.frontends.source.tiles import Global, NotUnderstood, Thing, Tile, Window
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, Region, Value
from bevel.ir.types import I1, DType

_DEEPEST_CALL, _MAX_CALLS = 4, 64  # beyond these, a helper is opaque
_MAX_ITEMS = 128  # of a tuple with those inside it; a larger one is opaque, since `t = t, t` doubles it
_RANGES, _STATIC_RANGE = ("builtins.range", f"{LANGUAGE}.range"), f"{LANGUAGE}.static_range"
_METHODS = {"to": "cast"} | {name: name for name in ("cast", "sum", "max", "min", "abs", "exp", "trans", "cumsum")}
_OPERAND_NAMES = {"where": ("condition", "x", "y"), "clamp": ("x", "min", "max"), "abs": ("x",)}
_OPERAND_NAMES |= dict.fromkeys(("maximum", "minimum"), ("x", "y"))

_CONSTRUCTS: dict[type, str] = {ast.Lambda: "a `lambda`", ast.With: "a `with`"}
_CONSTRUCTS |= {ast.ListComp: "a comprehension", ast.GeneratorExp: "a comprehension", ast.Break: "a `break`"}


class Replacement(NamedTuple):
    """What stands for an op that is removed: one of its operands, converted if the op converted it."""

    kept: ast.expr
    dtype: DType | None


class Site(NamedTuple):
    """A place in the source that holds an op which may be redundant."""

    node: ast.expr | ast.AugAssign
    operands: Sequence[ast.expr]
    removable: Removable


class Load(NamedTuple):
    line: int
    other: ast.expr | None  # a block pointer or a descriptor pads with zeros instead


@dataclass
class Lifted:
    """The frames of a function and of its helpers fill it in."""

    t: Language
    functions: Functions
    replaced: Mapping[ast.AST, Replacement]
    carries: dict[ast.AST, dict[str, Carry]]  # by loop
    kernel: Kernel = field(init=False)
    sites: list[Site] = field(default_factory=list)
    loads: dict[Op, Load] = field(default_factory=dict)  # those that fill their dead lanes
    with_effects: set[ast.AST] = field(default_factory=set)  # calls that cannot be dropped
    calls: int = 0


def lift(
    function: JitFunction,
    functions: Functions,
    replaced: Mapping[ast.AST, Replacement],
    assumes: Assumption = Assumption.NONE,
) -> Lifted:
    """The function as it reads once the replacements are made, for any arguments. Raises NotUnderstood."""
    carries: dict[ast.AST, dict[str, Carry]] = {}
    while True:
        lifted = Lifted(Language(assumes), functions, replaced, {loop: dict(each) for loop, each in carries.items()})
        _fill(lifted, function)
        if carries == (carries := {loop: each for loop, each in lifted.carries.items() if each}):
            return lifted


def _fill(lifted: Lifted, function: JitFunction) -> None:
    t, assumes, variables = lifted.t, lifted.t.assumes, {}
    is_helper = function.is_helper or not (function.is_launched or Assumption.LAUNCHED in assumes)
    if function.node.args.vararg or function.node.args.kwarg:
        raise NotUnderstood("it takes `*args` or `**kwargs`")
    for param in function.params:
        value = t.param(param.arg)
        is_constexpr = param.annotation and function.scope.resolve(param.annotation) == f"{LANGUAGE}.constexpr"
        # A helper's caller can pass a tile for a constexpr too, but hardly one that sizes an `arange`.
        is_scalar = function.is_launched if not is_helper else bool(is_constexpr) and _is_extent(function, param.arg)
        variables[param.arg] = Tile(value, frozenset([] if is_scalar or (is_constexpr and not is_helper) else [value]))
        if not is_helper:
            t.likely_scalars.add(value)
    frame = _Frame(lifted, function, variables, ())
    try:
        body = t.b.region([], lambda: frame.block(function.node.body))
    except TypeError as misuse:  # from a type rule
        raise NotUnderstood("its types or shapes could not be followed") from misuse
    lifted.kernel = Kernel(function.node.name, Region(t.params, body.ops))


def _unsupported(node: ast.AST) -> NotUnderstood:
    return NotUnderstood(f"it has {_CONSTRUCTS.get(type(node), f'syntax of the kind `{type(node).__name__}`')}")


def _unpacks(items: Sequence[ast.expr]) -> bool:
    """After a `*`, the positions of the items are not known."""
    return any(isinstance(item, ast.Starred) for item in items)


def _count(thing: Thing) -> int:
    return 1 + sum(map(_count, thing)) if isinstance(thing, list) else 1


def _is_extent(function: JitFunction, name: str) -> bool:
    calls = (node for node in function.nodes if isinstance(node, ast.Call))
    ranges = (call for call in calls if isinstance(call.func, ast.Attribute) and call.func.attr == "arange")
    return any(isinstance(arg, ast.Name) and arg.id == name for call in ranges for arg in call.args)


def _bound(helper: JitFunction, args: list[Thing], keywords: Variables) -> Variables | None:
    """What each parameter gets, or None if the call does not fit. Only constant defaults are known."""
    signature, names = helper.node.args, [param.arg for param in helper.params]
    positional = names[: len(names) - len(signature.kwonlyargs)]
    defaults = [*zip(positional[::-1], signature.defaults[::-1]), *zip(names[len(positional) :], signature.kw_defaults)]
    variables = {name: x.value for name, x in defaults if isinstance(x, ast.Constant)}
    variables |= dict(zip(names, args)) | keywords
    if signature.vararg or signature.kwarg or len(args) > len(positional) or variables.keys() != set(names):
        return None
    return variables


class _Frame:
    def __init__(self, lifted: Lifted, function: JitFunction, variables: Variables, callers: tuple[JitFunction, ...]):
        self.lifted, self.t = lifted, lifted.t
        self.function, self.variables, self.callers = function, variables, callers

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            try:
                self.statement(statement)
            except NotUnderstood as error:
                error.line = error.line or statement.lineno
                raise

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign([target], value):
                self.assign(target, self.expression(value))
            case ast.AugAssign(ast.Name(name) as target, symbol, value):
                if node not in self.lifted.replaced:
                    self.assign(target, self.binary(node, symbol, target, value))
            case ast.AnnAssign(ast.Name(name) as target, annotation, ast.expr() as value):
                if self.function.scope.resolve(annotation) == f"{LANGUAGE}.constexpr":
                    self.variables[name] = self.expression(value)
                else:  # it may be a constexpr under a name that is not known here
                    thing = self.expression(value)
                    self.assign(target, thing if isinstance(thing, Tile) else self.t.unknown(name, thing))
            case ast.Expr(value):
                self.expression(value)
            case ast.If(test, then, otherwise):
                arms = [self.arm(lambda: self.block(then)), self.arm(lambda: self.block(otherwise))]
                self.join(self.expression(test), arms)
            case ast.For(ast.Name(), _, _, []) | ast.While(_, _, []):
                self.loop(node)
            case ast.Return(value) | ast.Assert(value):
                # What follows a `return` is lifted as if it ran, which can only lose facts and add demand.
                self.t.consume("leave", self.expression(value) if value else None)
                self.t.effects += isinstance(node, ast.Assert)
            case ast.Pass() | ast.Raise():  # Triton compiles nothing that reaches a `raise`
                pass
            case _:
                raise _unsupported(node)

    def assign(self, target: ast.expr, thing: Thing) -> None:
        if isinstance(target, ast.Name):
            self.t.uses.note(thing, -1)
            self.variables[target.id] = self.as_variable(thing)
        elif isinstance(target, ast.Tuple | ast.List):
            if not isinstance(thing, list) or len(thing) != len(target.elts):
                thing = [self.t.unknown("item", thing) for _ in target.elts]
            for element, item in zip(target.elts, thing):
                self.assign(element, item)
        else:
            raise NotUnderstood("it assigns to an item or an attribute")

    def as_variable(self, thing: Thing) -> Thing:
        """Assignment turns a Python number into a tensor, which promotes differently."""
        if isinstance(thing, list):
            return [self.as_variable(item) for item in thing]
        if isinstance(thing, Tile) and not thing.shape and thing.dtype.kind == "unknown":
            dtype = self.t.typing.derived(("tensor", thing.dtype), dtypes.names_of(thing.dtype))
            return self.t.elementwise("tensor", [thing], dtype)
        return self.t.tensor(thing) if isinstance(thing, int | float) else thing

    def arm(self, run: Callable[[], object]) -> Callable[[], Variables]:
        def run_apart() -> Variables:
            before, self.variables = self.variables, dict(self.variables)
            run()
            after, self.variables = self.variables, before
            return after

        return run_apart

    def join(self, test: Thing, arms: Sequence[Callable[[], Variables]]) -> None:
        before, self.variables = self.variables, control.branch(self.t, test, arms)
        for name in self.variables.keys() - before.keys():
            if self.function.scope.home(name):  # one arm may have left the global of that name in sight
                self.variables[name] = self.t.unknown(name, self.variables[name])

    def range_of(self, node: ast.expr) -> tuple[list[Thing], bool]:
        """The bounds of a `for`, and whether Triton unrolls it."""
        if isinstance(node, ast.Call):
            callee, bounds = self.expression(node.func), [self.expression(arg) for arg in node.args]
            if isinstance(callee, Global) and callee.name in (*_RANGES, _STATIC_RANGE):
                return bounds, callee.name == _STATIC_RANGE
        raise NotUnderstood("it loops over something other than a range")

    def loop(self, node: ast.For | ast.While) -> None:
        t, outside = self.t, self.variables
        counter_name = node.target.id if isinstance(node, ast.For) and isinstance(node.target, ast.Name) else None
        bounds, is_unrolled = self.range_of(node.iter) if isinstance(node, ast.For) else (None, False)
        assigned = assigned_names(ast.walk(node))
        changed = [name for name in assigned if name in outside]
        carries = self.lifted.carries.setdefault(node, {})
        tiles = {name: x for name in changed if isinstance(x := outside[name], Tile) and name != counter_name}
        if is_unrolled:  # a scalar may be a constexpr, and a tile of unknown type is seldom more than an address
            tiles = {name: x for name, x in tiles.items() if x.shape and x.dtype.kind != "unknown"}
        carried = {name: self.as_variable(x) for name, x in tiles.items() if carries.get(name) is not Carry.NOTHING}
        # The rest may change their type from one iteration to the next, so nothing is known about them.
        loose = [name for name in (assigned if is_unrolled else changed) if name not in carried]

        def body(counter: Value, params: Variables) -> Variables:
            self.variables = outside | params | {name: t.unknown(name) for name in loose if name in outside}
            if counter_name:
                dtype = dtypes.one_of(dtypes.INTEGERS if is_unrolled else dtypes.COUNTERS)
                self.variables[counter_name] = t.elementwise("counter", [Tile(counter)], dtype)
            if isinstance(node, ast.While):
                t.consume("condition", self.expression(node.test))
            self.block(node.body)
            for name in (*changed, *loose):
                t.uses.note(outside.get(name))
                t.uses.note(self.variables.get(name))
            t.consume("carry", [self.variables.get(name) for name in loose])
            return self.variables

        results = control.loop(t, [bounds, *(outside.get(name) for name in loose)], carried, carries, is_unrolled, body)
        self.variables = outside | results | {name: t.unknown(name) for name in loose}

    def expression(self, node: ast.expr) -> Thing:
        t = self.t
        if isinstance(node, ast.Name):
            t.uses.note(thing := self.variables[node.id] if node.id in self.variables else self.global_name(node))
            return thing
        if replacement := self.lifted.replaced.get(node):
            kept = self.expression(replacement.kept)
            return t.tl_cast(kept, replacement.dtype) if replacement.dtype else kept
        match node:
            case ast.Constant(value):
                return value
            case ast.BinOp(left, symbol, right):
                return self.binary(node, symbol, left, right)
            case ast.Call():
                effects = t.effects
                result = self.call(node)
                if t.effects != effects:
                    self.lifted.with_effects.add(node)
                return result
            case ast.Attribute(owner):
                return self.attribute(node, self.expression(owner))
            case ast.Subscript(owner, index):
                return self.subscript(self.expression(owner), index)
            case ast.Compare(left, [comparison], [right]):
                return t.compare(type(comparison), self.expression(left), self.expression(right))
            case ast.UnaryOp(sign, operand):
                return t.unary(type(sign), self.expression(operand))
            case ast.Starred(unpacked):
                return self.expression(unpacked)
            case ast.Tuple(items) | ast.List(items):
                things = [self.expression(item) for item in items]
                return things if _count(things) <= _MAX_ITEMS and not _unpacks(items) else t.unknown("tuple", things)
            case ast.BoolOp(logic, parts):
                things = [self.expression(part) for part in parts]
                if not all(isinstance(x, Tile) and x.dtype is I1 and x.shape for x in things):
                    return t.unknown("logic", things)
                for thing in things[1:]:
                    things[0] = t.binary(ast.BitAnd if isinstance(logic, ast.And) else ast.BitOr, things[0], thing)
                return things[0]
            case ast.IfExp(test, then, otherwise):
                arms = [lambda: {"": self.expression(then)}, lambda: {"": self.expression(otherwise)}]
                return control.branch(t, self.expression(test), arms)[""]
            case ast.Compare() | ast.JoinedStr() | ast.FormattedValue() | ast.Slice():
                children = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
                return t.unknown("expression", [self.expression(child) for child in children])
        raise _unsupported(node)

    def global_name(self, node: ast.Name) -> Thing:
        if node.id in self.function.locals:
            raise NotUnderstood(f"`{node.id}` may be read before it is set")
        meaning = self.function.scope.resolve(node)
        if isinstance(meaning, str):
            return float("inf") if meaning == "math.inf" else Global(meaning)
        if meaning and meaning in self.lifted.functions and len(self.lifted.functions[meaning].decorators) == 1:
            return self.lifted.functions[meaning]
        home = self.function.scope.home(node.id)
        return self.t.constant(f"{node.id}_{getattr(home and home.node, 'lineno', 0)}")

    def attribute(self, node: ast.Attribute, owner: Thing) -> Thing:
        """A module that is not Triton's may have members that are."""
        first = node.value
        while isinstance(first, ast.Attribute):
            first = first.value
        if isinstance(owner, Global) and isinstance(first, ast.Name) and first.id not in self.function.locals:
            meaning = self.function.scope.resolve(node)
            if isinstance(meaning, str) and meaning.partition(".")[0] == "triton":
                return Global(meaning)
        return self.t.attribute(owner, node.attr)

    def subscript(self, owner: Thing, index: ast.expr) -> Thing:
        parts = index.elts if isinstance(index, ast.Tuple) else [index]
        keeps = [isinstance(part, ast.Slice) and not (part.lower or part.upper or part.step) for part in parts]
        adds = [isinstance(part, ast.Constant) and part.value is None for part in parts]
        if isinstance(owner, Tile) and any(adds) and all(keep or add for keep, add in zip(keeps, adds)):
            return self.t.index(owner, keeps)
        at = self.expression(index)
        if isinstance(owner, list) and type(at) is int and -len(owner) <= at < len(owner):
            return owner[at]
        return self.t.unknown("item", [owner, at])

    def binary(self, node: ast.expr | ast.AugAssign, symbol: ast.operator, *operands: ast.expr) -> Thing:
        left, right = map(self.expression, operands)
        self.t.last = None
        result = self.t.binary(type(symbol), left, right)
        self.note(node, operands)
        return result

    def note(self, node: ast.expr | ast.AugAssign, operands: Sequence[ast.expr]) -> None:
        """An op inside a helper is judged when that helper is lifted by itself, as other files may call it too."""
        if self.t.last and not self.callers:
            self.lifted.sites.append(Site(node, operands, self.t.last))

    def call(self, node: ast.Call) -> Thing:
        t, written = self.t, list(node.args)
        if isinstance(node.func, ast.Attribute):
            owner = self.expression(node.func.value)
            callee, args = (self.attribute(node.func, owner), []) if isinstance(owner, Global) else (None, [owner])
            # An argument may be an aggregate with methods of its own, but not one that is called `to`.
            if isinstance(owner, Tile) and node.func.attr in _METHODS and (owner.shape or node.func.attr == "to"):
                callee, written = Global(f"{LANGUAGE}.{_METHODS[node.func.attr]}"), [node.func.value, *written]
        else:
            callee, args = self.expression(node.func), []
        args += [self.expression(arg) for arg in node.args]
        named = {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
        if len(named) != len(node.keywords):
            raise NotUnderstood("it has `**` in a call")
        if _unpacks(node.args):
            return t.call("call", [args, *map(self.expression, named.values())], {})
        keywords = {name: self.expression(value) for name, value in named.items()}
        if isinstance(callee, JitFunction) and (result := self.inline(callee, args, keywords)) is not NotImplemented:
            return result
        match node.func, args:
            case ast.Attribute(_, "load"), [Window(offsets=None) as descriptor, offsets] if not callee and not named:
                loaded = t.load_window(descriptor, offsets, list(range(len(descriptor.extents))))
                if loaded is not NotImplemented:
                    return self.note_load(node, loaded, None)
        t.last = None
        result = t.call(callee.name if isinstance(callee, Global) else "call", args, keywords)
        name = callee.name.rpartition(".")[2] if isinstance(callee, Global) else ""
        if name in _OPERAND_NAMES and t.last:
            self.note(node, [*written, *(named[part] for part in _OPERAND_NAMES[name][len(written) :])])
        elif name == "load":
            self.note_load(node, result, written[2] if written[2:] else named.get("other"))
        return result

    def note_load(self, node: ast.Call, result: Tile, other: ast.expr | None) -> Tile:
        if (load := result.value.defined_by(ops.LOAD)) and "fill" in load.named:
            self.lifted.loads[load] = Load((other or node).lineno, other)
        return result

    def inline(self, helper: JitFunction, args: list[Thing], keywords: Variables) -> Thing:
        callers, variables = (*self.callers, self.function), _bound(helper, args, keywords)
        self.lifted.calls += 1
        if variables is None or helper in callers or len(callers) > _DEEPEST_CALL or self.lifted.calls > _MAX_CALLS:
            return NotImplemented
        frame, (*leading, last) = _Frame(self.lifted, helper, variables, callers), helper.node.body
        returns = [node for node in helper.nodes if isinstance(node, ast.Return)]
        try:
            if returns == [last] and returns[0].value:
                frame.block(leading)
                return self.returned(frame.expression(returns[0].value))
            frame.block(helper.node.body)
        except NotUnderstood:
            return NotImplemented
        return self.t.unknown("result")

    def returned(self, thing: Thing) -> Thing:
        """Releases differ on whether a constexpr that a helper returns becomes a tensor."""
        if isinstance(thing, list):
            return [self.returned(item) for item in thing]
        if isinstance(thing, int | float) or (isinstance(thing, Tile) and not thing.shape and not thing.dtype.is_float):
            return self.t.elementwise("returned", [thing])
        return thing
