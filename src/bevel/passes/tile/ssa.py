"""From block IR back to values: buffers become scalars or tiles that control flow carries."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bevel.analysis.footprints import with_nested
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, Region, Value, const
from bevel.ir.rewrite import Rewriter


def promote_variables(kernel: Kernel, is_chosen: Callable[[Op], bool] = lambda alloc: True) -> Kernel:
    """Replace each buffer of one element with its value, unless a parallel loop or a whole-tile op shares it."""
    allocs = (op for op in kernel.body.walk() if op.kind is ops.ALLOC and is_chosen(op))
    variables = {op.result for op in allocs if op.result.type.elements == 1}
    for op in kernel.body.walk():
        if op.kind is ops.PARALLEL:
            inside = list(with_nested(op))
            written = {buffer for inner in inside for buffer in ops.buffers_written(inner)}
            variables -= written.difference(*(inner.results for inner in inside))
        elif op.kind not in (ops.GET, ops.PUT):
            variables.difference_update(op.args)
    return _Variables(kernel, variables).run()


class Promoter(Rewriter):
    """Keeps in `held` what each promoted buffer holds now. A buffer that nothing has written holds zeros."""

    def __init__(self, kernel: Kernel, promoted: set[Value]) -> None:
        super().__init__(kernel)
        self.promoted, self.held = promoted, dict[Value, Value]()

    def hold(self, buffer: Value, value: Value) -> None:
        self.held[buffer] = value
        if value.op is not None and value.name is None:
            value.name = buffer.name

    def blank(self, buffer: Value) -> Value:
        return self.b.broadcast(const(0, buffer.dtype), buffer.shape)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind is ops.ALLOC and op.result in self.promoted:
            self.held[op.result] = self.blank(op.result)
            return []
        if op.kind not in ops.CONTROL:
            return self.copy(op)
        written = {buffer for inner in with_nested(op) for buffer in ops.buffers_written(inner)}
        carried, before, b = [buffer for buffer in self.held if buffer in written], dict(self.held), self.b

        def body(region: Region) -> Callable[..., list[Value]]:
            def run(*args: Value) -> list[Value]:
                self.held = {**before, **dict(zip(carried, args[len(region.params) :]))}
                return self.inline(region, args[: len(region.params)]) + [self.held[buffer] for buffer in carried]

            return run

        args = self.each(op.args) + [before[buffer] for buffer in carried]
        if op.kind is ops.IF:
            results = b.branch(args[0], *map(body, op.regions))
        elif op.kind is ops.FOR:
            params = [Value(x.type, x.name) for x in op.body.params]
            params += [Value(before[x].type, x.name) for x in carried]
            results = b.emit(ops.FOR, args, op.attrs, regions=[b.region(params, body(op.body), is_loop=True)])
        else:
            results = b.loop_while(body(op.regions[0]), body(op.body), args)
        self.held = before
        for buffer, value in zip(carried, results[len(op.results) :]):
            self.hold(buffer, value)
        return results[: len(op.results)]


class _Variables(Promoter):
    def blank(self, buffer: Value) -> Value:
        return const(0, buffer.dtype)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind is ops.GET and op.buffer in self.promoted:
            return [self.held[op.buffer]]
        if op.kind is ops.PUT and op.buffer in self.promoted:
            self.hold(op.buffer, self[op.value])
            return []
        return super().visit(op)
