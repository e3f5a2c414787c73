"""The simple forms of a parallel loop that the Ascend passes look for, and a pass that removes one of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from bevel.analysis.footprints import with_nested
from bevel.ir import ops
from bevel.ir.nodes import Const, Kernel, Op, Region, Value, is_const
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.ir.types import Shape
from bevel.passes.runner import Options, compiler_pass


def squeezed(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def walked_indices(access: Op) -> tuple[Value, ...] | None:
    """Those of a `get` or a `put` on the buffer's axes of more than one lane. None if one index covers it all."""
    shape, indices = access.args[0].shape, ops.element_indices(access)
    if len(indices) != len(shape):
        return indices if len(squeezed(shape)) == 1 else None
    return tuple(index for index, extent in zip(indices, shape) if extent != 1)


def is_in_step(access: Op, loop: Op) -> bool:
    """Whether each lane of the loop has its own lane of a buffer of the same shape."""
    is_plain = walked_indices(access) == loop.regions[0].params and not any(
        x.shape for x in (*access.results, *access.args[1:])
    )
    return is_plain and squeezed(access.args[0].shape) == loop.shape


def only_put(loop: Op) -> Op | None:
    body = loop.regions[0].ops if loop.kind is ops.PARALLEL else ()
    return body[-1] if body and body[-1].kind is ops.PUT and is_in_step(body[-1], loop) else None


def as_fill(loop: Op) -> tuple[Value, Const] | None:
    put = only_put(loop)
    if put is None or len(loop.regions[0].ops) > 1 or not isinstance(value := put.args[1], Const):
        return None
    return put.args[0], value


def as_copy(loop: Op) -> tuple[Value, Value] | None:
    """The target and the source."""
    put = only_put(loop)
    get = put.args[1].defined_by(ops.GET) if put else None
    if put is None or get is None or loop.regions[0].ops != (get, put) or not is_in_step(get, loop):
        return None
    return put.args[0], get.args[0]


def is_on_cube(loop: Op) -> bool:
    return any(x.type.scope in ("l1", "l0c") for inner in with_nested(loop) for x in inner.args)


def starts_at_zero(op: Op, name: str = "box", shape: Shape | None = None) -> bool:
    return all(is_const(lo, 0) for lo, _ in op.box(name, shape))


@compiler_pass("plan memory", optional=True)
def merge_copies(kernel: Kernel, options: Options) -> Kernel:
    """Where a tile is copied to a new buffer and never used again, go on using the old one."""
    heirs: dict[Op, tuple[Value, Value]] = {}
    for region in kernel.body.walk_regions():
        heirs |= _last_copies(region)

    def merge(r: Rewriter, op: Op) -> Sequence[Value] | None:
        if op not in heirs:
            return None
        r.env[heirs[op][0]] = r[heirs[op][1]]
        return []

    return rewrite(kernel, merge) if heirs else kernel


def _last_copies(region: Region) -> dict[Op, tuple[Value, Value]]:
    own = {op.result for op in region.ops if op.kind is ops.ALLOC and op.attrs["scope"] == "local"}
    users: dict[Value, list[Op]] = defaultdict(list)
    for top in region.ops if own else ():
        for buffer in own.intersection(x for op in with_nested(top) for x in op.args):
            users[buffer].append(top)
    copies = {op: pair for op in region.ops if (pair := as_copy(op)) and own.issuperset(pair)}
    return {op: (x, y) for op, (x, y) in copies.items() if x.type == y.type and users[x][0] is op is users[y][-1]}


@compiler_pass("vectorise", optional=True)
def hoist_branches(kernel: Kernel, options: Options) -> Kernel:
    """Where all the lanes of a loop take or skip one branch, such as an index's guard, branch round the loop."""

    def hoist(r: Rewriter, loop: Op) -> Sequence[Value] | None:
        statements = [op for op in loop.regions[0].ops if not op.is_pure] if loop.kind is ops.PARALLEL else []
        if len(statements) != 1 or (branch := statements[0]).kind is not ops.IF or branch.regions[1].ops:
            return None
        (body,), condition = loop.regions, branch.args[0]
        if condition.op in body.ops or branch.results:
            return None

        def lane(at: tuple[Value, ...]) -> None:
            r.env.update(zip(body.params, at))
            r.visit_all([*body.ops[: body.ops.index(branch)], *branch.regions[0].ops])

        return r.b.branch(r[condition], lambda: r.b.parallel(loop.shape, r.box(loop.box()), lane))

    return rewrite(kernel, hoist)
