"""Induction-variable substitution: offsets and pointers that control flow carries, as functions of scalars."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bevel.analysis.scopes import Scopes
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.folding import unbroadcast
from bevel.ir.nodes import Const, Kernel, Op, Region, Value, const
from bevel.ir.rewrite import Rewriter
from bevel.ir.types import I1, I64, DType
from bevel.passes.runner import Options, compiler_pass


@compiler_pass("legalise", optional=True)
def substitute_induction_variables(kernel: Kernel, options: Options) -> Kernel:
    """Replace a carried tile that only ever moves by scalars with its first value plus one scalar.

    `p = p0; for t: use(p); p += step` becomes `for t: use(p0 + t * step)`. Masks and addresses are then judged as
    functions of the iteration, never by their first value. Each round handles one more level of nesting.
    """
    replaces_scalars = True
    while any(op.results and op.regions for op in kernel.body.walk()):
        rewriter = _Inductions(kernel, replaces_scalars)
        kernel, replaces_scalars = rewriter.run(), False
        if not rewriter.changed_nested:
            break
    return kernel


def _step_dtype(value: Value) -> DType:
    return I64 if value.dtype.is_pointer else value.dtype


def _shifted(b: Builder, origin: Value, distance: Value) -> Value:
    if distance is const(0, distance.dtype):
        return origin
    return b(ops.ADDPTR if origin.dtype.is_pointer else ops.ADD, origin, distance)


class _Inductions(Rewriter):
    def __init__(self, kernel: Kernel, replaces_scalars: bool) -> None:
        super().__init__(kernel)
        self.scopes, self.floating, self.replaces_scalars = Scopes(kernel), Builder(), replaces_scalars
        self.top_level = set(kernel.body.ops)
        self.changed_nested = False

    def origins(self, value: Value) -> Iterator[tuple[Value, Value]]:
        """Each earlier value that this one is a scalar distance from, with that distance."""
        f, dtype = self.floating, _step_dtype(value)
        distance: Value = const(0, dtype)
        while True:
            yield value, distance
            op = value.defined_by(ops.ADD, ops.SUB, ops.ADDPTR)
            if op is None or not dtype.is_int or dtype is I1:
                return
            origin, step = op.args
            if op.kind is ops.ADD and (step.shape == value.shape if value.shape else step.owner and not origin.owner):
                origin, step = step, origin
            if unbroadcast(step).shape or origin.shape != value.shape:
                return
            distance = f(ops.SUB if op.kind is ops.SUB else ops.ADD, distance, f.cast(unbroadcast(step), dtype))
            value = origin

    def distance(self, value: Value, origin: Value) -> Value | None:
        return next((distance for earlier, distance in self.origins(value) if earlier is origin), None)

    def visit(self, op: Op) -> Sequence[Value]:
        if not op.results or op.kind not in ops.CONTROL:
            return self.copy(op)
        return self.branch(op) if op.kind is ops.IF else self.loop(op)

    def branch(self, op: Op) -> Sequence[Value]:
        arms, origins = [list(arm.yields) for arm in op.regions], dict[int, Value]()
        for slot, (one, other) in enumerate(zip(*arms)):
            for origin, distance in self.origins(one) if one.shape or one is other else ():
                if (other_distance := self.distance(other, origin)) and self.scopes.is_available(origin, op):
                    origins[slot], arms[0][slot], arms[1][slot] = origin, distance, other_distance
                    break
        self.changed_nested |= bool(origins) and op not in self.top_level
        starts = {slot: self[origin] for slot, origin in origins.items()}
        bodies = [lambda r=r, y=y: self.inline(Region((), r.ops, y), ()) for r, y in zip(op.regions, arms)]
        results = list(self.b.branch(self[op.condition], *bodies))
        for slot, start in starts.items():
            is_same = op.regions[0].yields[slot] is op.regions[1].yields[slot]
            results[slot] = start if is_same else _shifted(self.b, start, results[slot])
        return results

    def loop(self, op: Op) -> Sequence[Value]:
        b, is_for, first, last = self.b, op.kind is ops.FOR, op.regions[0], op.body
        if not is_for and first.yields[1:] != first.params:
            return self.copy(op)
        bounds, inits = self.each(op.bounds), self.each(op.inits)
        steps: dict[int, Value] = {}
        for slot, (param, following) in enumerate(zip(last.params[is_for:], last.yields)):
            step = self.distance(following, param)
            is_regular = step is not None and is_for and self.scopes.is_available(step, op)
            if step is not None and (param.shape or following is param or (is_regular and self.replaces_scalars)):
                steps[slot] = step
        self.changed_nested |= bool(steps) and op not in self.top_level
        is_constant = {slot: last.yields[slot] is last.params[is_for + slot] for slot in steps}

        def lead_of(slot: int) -> Value | None:
            """Of a second counter over the loop's own. Then what is worked out from each of the two is the same."""
            is_alike = not inits[slot].shape and inits[slot].dtype is bounds[0].dtype and steps[slot] is op.step
            lead = self.distance(op.inits[slot], op.start) if is_alike else None
            return lead if isinstance(lead, Const) else None

        def restored(values: Sequence[Value], counter: Value | None = None) -> list[Value]:
            iteration = b(ops.ITERATION, counter, bounds[0], bounds[2]) if counter is not None else None
            values = list(values)
            for slot, step in steps.items():
                if counter is not None and not is_constant[slot] and (lead := lead_of(slot)) is not None:
                    values[slot] = b(ops.ADD, counter, lead)
                    continue
                if iteration is not None and not is_constant[slot] and self.scopes.is_available(step, op):
                    values[slot] = b(ops.MUL, b.cast(iteration, step.dtype), self[step])
                values[slot] = inits[slot] if is_constant[slot] else _shifted(b, inits[slot], values[slot])
            return values

        def body(*args: Value) -> list[Value]:
            values = args[is_for:]
            yields = self.inline(last, [*args[:is_for], *restored(values, args[0] if is_for else None)])
            for slot, step in steps.items():
                yields[slot] = values[slot] if is_constant[slot] else b(ops.ADD, values[slot], self[step])
            return yields

        carried = [const(0, steps[slot].dtype) if slot in steps else init for slot, init in enumerate(inits)]
        if not is_for:
            return restored(b.loop_while(lambda *args: [self.inline(first, restored(args))[0], *args], body, carried))
        region = b.region([value.type for value in (bounds[0], *carried)], body, is_loop=True)
        return restored(b.emit(ops.FOR, bounds + carried, op.attrs, regions=[region]))
