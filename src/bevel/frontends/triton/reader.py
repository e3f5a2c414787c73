"""Reads TTIR into tile IR, as it stands: calls are inlined and branches become regions, but nothing is optimised."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import TypeVar

from bevel.analysis.footprints import with_nested
from bevel.analysis.run_ahead import steering
from bevel.errors import BevelError, Location
from bevel.frontends.triton import compat
from bevel.frontends.triton.ascend.cores import resolve_cores
from bevel.frontends.triton.attributes import unknown_attribute
from bevel.frontends.triton.generic_form import respelled
from bevel.frontends.triton.hints import hinted
from bevel.frontends.triton.syntax import Module, RawBlock, RawOp, parse_type
from bevel.frontends.triton.translate import translate
from bevel.frontends.triton.windows import Item, Window, flatten, unflatten
from bevel.ir import limits, ops
from bevel.ir.builder import BoundedBuilder, given
from bevel.ir.nodes import FALSE, TRUE, Kernel, Op, Region, Value, const
from bevel.ir.rewrite import flows_into, reachable
from bevel.ir.types import I1, I64, Type
from bevel.ir.verifier import MISUSE, check_op, describe
from bevel.passes.tile.loop_steps import counting_up

_PARAM = re.compile(r"(%[\w.$-]+): (\S+?(?:, [^%]*?>)?)(?= |\)|, %|$)([^%]*)")
_SUCCESSOR = re.compile(r"(\^\w+)(?:\(([^:]*):)?")
_LEAVES = {"tt.return", "scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return", "tt.map_elementwise.return"}
_OUT = "out"
_T = TypeVar("_T")

# Where control goes next: for each block (or out of the region), whether it goes there, and with what.
Exits = dict[str, tuple[Value, list[Item]]]


def read_ttir(text: str, file: str = "<ttir>", first_column: int | None = None) -> Kernel:
    module, first = respelled(Module(text, file)), compat.first_column() if first_column is None else first_column
    kernel = Reader(module, first).kernel()
    return resolve_cores(Reader(module, first, polled).kernel() if (polled := polled_loads(kernel)) else kernel)


def polled_loads(kernel: Kernel) -> set[Location | None]:
    """Where a `while` waits on a load that bypasses the cache. Such a load is as good as volatile."""
    found = set[Location | None]()
    for loop in (op for op in kernel.body.walk() if op.kind is ops.WHILE):
        if loads := [op for op in with_nested(loop) if "cache" in op.attrs and ops.refetches(op)]:
            deciding = reachable(steering(loop), _sources)
            found.update(op.loc for op in loads if op.result in deciding)
    return found


def _sources(value: Value) -> Sequence[Value]:
    if (op := value.op or value.owner) is None:
        return ()
    return [*(flows_into(value) or ()), *steering(op)] if op.kind in ops.CONTROL else op.operands


class _CheckingBuilder(BoundedBuilder):
    def check(self, op: Op) -> None:
        check_op(op)
        super().check(op)


class Reader:
    def __init__(self, module: Module, first_column: int, polled: Container[Location | None] = ()) -> None:
        self.module, self.first_column, self.polled = module, first_column, polled
        self.b: BoundedBuilder = _CheckingBuilder(optimise=False)
        self.names: dict[str, Item] = {}
        self.assumed: dict[Value, Value] = {}  # values, with what `tl.assume` has said of them
        self.call_site: Location | None = None
        self.active: list[str] = []
        self.ops_read = 0
        self.functions: dict[str, RawOp] = {}
        # MLIR spells what is not ASCII in hexadecimal, and keeps the real name in a location.
        self.real_names = {
            "".join(c if c.isascii() else c.encode().hex().upper() for c in text).lstrip("_"): text
            for text in module.strings
            if text.isidentifier() and not text.isascii()
        }

    def real_name(self, name: str) -> str:
        return self.real_names.get(name.lstrip("_"), name)

    def kernel(self) -> Kernel:
        top = self.module.top.ops
        if len(top) == 1 and top[0].name == "module" and top[0].regions:
            top = top[0].regions[0][0].ops
        for op in top:
            if op.name != "tt.func" or not op.regions or not re.search(r'@["\w]', op.text):
                raise self.module.error(f"expected a function, found `{op.name}`", op.line)
            self.functions[self.module.symbol(op.text)] = op
        entries = [name for name, op in self.functions.items() if not op.text.startswith(" private")]
        if len(entries) != 1:
            raise self.module.error(f"expected one public function, found {len(entries)}", 1)
        entry = self.functions[entries[0]]
        self.b.loc = loc = self.location(entry)
        params, multiples, items = self.guarded(entry, self.entry_params)
        body = self.b.region(params, lambda *_: flatten(self.guarded(entry, lambda _: self.call(entries[0], items))))
        if body.yields:
            raise self.module.error("a kernel cannot return a value", entry.line)
        return Kernel(
            entries[0], body, {"multiples": tuple(multiples)} if any(n > 1 for n in multiples) else {}, loc=loc
        )

    def entry_params(self, entry: RawOp) -> tuple[list[Value], list[int], list[Item]]:
        """A descriptor becomes its base and its padding flag. Its extents and strides follow it already."""
        params: list[Value] = []
        multiples, items = [], list[Item]()
        for name, type_text, rest in _PARAM.findall(entry.text):
            if window := Window.of_type(type_text):
                params += [
                    Value(window.base.type, self.real_name(name[1:])),
                    Value(Type(I1), f"{name[1:]}_pads_with_nan"),
                ]
                multiples += [16, 1]
                items.append(replace(window, base=params[-2], pads_with_nan=params[-1]))
            else:
                params.append(Value(parse_type(type_text), self.real_name(name[1:])))
                hint = re.search(r"tt\.divisibility = ([1-9]\d{0,8})", rest)
                multiples.append(int(hint[1]) if hint else 1)
                items.append(params[-1])
        if any(param.shape for param in params):
            raise TypeError("a kernel cannot take a tile")
        for position, item in enumerate(items):
            if isinstance(item, Window):
                rank = len(item.block)
                sizes = flatten(items[position + 1 : position + 1 + 2 * rank])
                if len(sizes) != 2 * rank:
                    raise TypeError("a descriptor's extents and strides must follow it")
                items[position] = replace(item, extents=tuple(sizes[:rank]), strides=(*sizes[rank:-1], const(1, I64)))
        return params, multiples, items

    def location(self, op: RawOp) -> Location | None:
        """Code of Triton's own library counts as the line that calls it."""
        loc = self.module.location(op.place)
        if loc is None:
            return self.call_site or (self.b.loc if op.place else Location(self.module.file, op.line))
        if self.call_site and compat.is_library_file(loc.file):
            return self.call_site
        return Location.at_byte(loc.file, loc.line, loc.column - self.first_column + 1, self.call_site)

    def guarded(self, op: RawOp, read: Callable[[RawOp], _T]) -> _T:
        try:
            return read(op)
        except (*MISUSE, StopIteration, OverflowError) as misuse:
            raise self.module.error(f"cannot read this `{op.name}`: {describe(misuse)}", op.line) from None

    def refuse(self, what: str, hint: str) -> BevelError:
        return BevelError("unsupported-op", f"Bevel cannot compile {what}", self.b.loc, hint)

    def items(self, op: RawOp) -> list[Item]:
        return list(map(self.item, op.operands))

    def item(self, name: str) -> Item:
        if not all(map(self.b.can_use, flatten([self.names[name]]))):
            raise TypeError(f"`{name}` is used outside the region that defines it")
        item = self.names[name]
        assumed = self.assumed.get(item) if isinstance(item, Value) else None
        return assumed if assumed and self.b.can_use(assumed) else item

    def call(self, name: str, args: Sequence[Item]) -> list[Item]:
        if name in self.active:
            raise self.refuse("a function that calls itself", "write the recursion as a loop, or on a constexpr")
        limits.check_nesting(len(self.active), self.b.loc, "calls")
        function = self.functions[name]
        outer = self.names, self.call_site
        self.names = dict(zip((name for name, _, _ in _PARAM.findall(function.text)), args, strict=True))
        self.call_site = self.b.loc if self.active else None
        self.active.append(name)
        results = self.inline(function.regions[0])
        self.active.pop()
        self.names, self.call_site = outer
        return results

    def inline(self, blocks: list[RawBlock], args: Sequence[Item] = ()) -> list[Item]:
        """Read a region at the current point, and return what it gives back."""
        flow = _Flow(self, blocks)
        exits = flow.enter(blocks[0], args)
        if list(exits) != [_OUT]:
            raise self.module.error("these branches form a loop", blocks[0].ops[-1].line)
        return exits[_OUT][1]

    def region(self, blocks: list[RawBlock], like: Sequence[Item]) -> Region:
        params = [value.type for value in flatten(like)]
        return self.b.region(params, lambda *args: flatten(self.inline(blocks, unflatten(like, args))))

    def read(self, op: RawOp) -> None:
        self.b.loc, self.ops_read = self.location(op), self.ops_read + 1
        limits.check_size(self.ops_read, self.b.loc)  # a call builds nothing, but calls can multiply without end
        results = self.guarded(op, self._results)
        if name := unknown_attribute(op):
            raise self.refuse(f"`{op.name}` with the attribute `{name}`", "it may be newer than this Bevel")
        if op.results and len(results) != len(op.results):
            raise self.module.error(f"`{op.name}` gives {len(results)} results, not {len(op.results)}", op.line)
        for name, result in zip(op.results, results):
            self.names[name] = hinted(self.b, op, result) if len(results) == 1 else result
            if isinstance(result, Value) and result.op and not result.name:
                result.name = self.real_name(re.sub(r"(_\d+)?(#\d+)?$", "", name[1:]))

    def _results(self, op: RawOp) -> Sequence[Item]:
        return _STRUCTURED[op.name](self, op) if op.name in _STRUCTURED else translate(self, op, self.items(op))

    def _call(self, op: RawOp) -> Sequence[Item]:
        return self.call(self.module.symbol(op.text), self.items(op))

    def _if(self, op: RawOp) -> Sequence[Item]:
        (condition,) = flatten(self.items(op))
        then, otherwise = [*op.regions, [RawBlock()]][:2]

        def arm(blocks: list[RawBlock]) -> Exits:
            return {_OUT: (TRUE, self.inline(blocks))}

        return self.fork(condition, lambda: arm(then), lambda: arm(otherwise))[_OUT][1]

    def _for(self, op: RawOp) -> Sequence[Item]:
        counter, *names = op.operands
        bounds, carried = flatten([self.item(name) for name in names[:3]]), [self.item(name) for name in names[4::2]]
        dtype = bounds[0].dtype
        if op.text.startswith(" unsigned"):
            bounds = [self.b.cast(bound, I64, unsigned=True) for bound in bounds]
        bounds, mirrored = counting_up(self.b, bounds)

        def body(index: Value, *values: Value) -> list[Value]:
            index = self.b.cast(mirrored(index), dtype)
            params = [index, *unflatten(carried, values)]
            params = [hinted(self.b, op, param, f"_arg{k}") for k, param in enumerate(params)]
            self.names.update(zip([counter, *names[3::2]], params))
            return flatten(self.inline(op.regions[0]))

        region = self.b.region([bounds[0].type, *(value.type for value in flatten(carried))], body)
        attrs = given(stages=op.integer("num_stages", 0) or None)
        return unflatten(carried, self.b.emit(ops.FOR, bounds + flatten(carried), attrs, regions=[region]))

    def _while(self, op: RawOp) -> Sequence[Item]:
        carried, passed = [self.item(name) for name in op.operands[1::2]], list[Item]()

        def test(*values: Value) -> list[Value]:
            self.names.update(zip(op.operands[::2], unflatten(carried, values)))
            passed.extend(self.inline(op.regions[0]))
            return flatten(passed)

        def body(*values: Value) -> list[Value]:
            return flatten(self.inline(op.regions[1], unflatten(passed[1:], values)))

        results = self.b.loop_while(test, body, flatten(carried))
        return unflatten(passed[1:], results)

    def fork(self, condition: Value, *arms: Callable[[], Exits]) -> Exits:
        """An `if` whose arms may leave for different places. An arm gives zeros for those that it does not reach."""
        b = self.b
        exits: list[Exits] = []
        regions = [b.region([], lambda: exits.append(arm())) for arm in arms]
        places = {place: items for arm_exits in exits for place, (_, items) in arm_exits.items()}

        def yields(arm_exits: Exits) -> list[Value]:
            values = []
            for place, like in places.items():
                if len(places) > 1:
                    values.append(arm_exits[place][0] if place in arm_exits else FALSE)
                if place in arm_exits:
                    values += flatten(arm_exits[place][1])
                else:
                    values += [b.broadcast(const(0, value.dtype), value.shape) for value in flatten(like)]
            return values

        regions = [Region((), region.ops, yields(arm_exits)) for region, arm_exits in zip(regions, exits)]
        results = iter(b.emit(ops.IF, [condition], regions=regions))
        return {
            place: (next(results) if len(places) > 1 else TRUE, unflatten(like, [next(results) for _ in flatten(like)]))
            for place, like in places.items()
        }


_STRUCTURED = {"tt.call": Reader._call, "scf.if": Reader._if, "scf.for": Reader._for, "scf.while": Reader._while}


class _Flow:
    """Turns a region's branches, which never loop, into nested `if`s without copying any block.

    A block is read once all the branches to it have been. Where only some paths reach it, a flag guards it.
    """

    def __init__(self, reader: Reader, blocks: list[RawBlock]) -> None:
        self.reader = reader
        self.blocks = {block.label: block for block in blocks}
        self.edges_to: Counter[str] = Counter()
        self.edges_read: list[str] = []
        pending = blocks[:1] if len(blocks) > 1 else []
        while pending:
            for label, _ in self.successors(pending.pop()):
                self.edges_to[label] += 1
                if self.edges_to[label] == 1 and label in self.blocks:
                    pending.append(self.blocks[label])

    @staticmethod
    def successors(block: RawBlock) -> list[tuple[str, str]]:
        return _SUCCESSOR.findall(block.ops[-1].text) if block.ops and block.ops[-1].name.startswith("cf.") else []

    def enter(self, block: RawBlock, args: Sequence[Item]) -> Exits:
        reader, first_edge = self.reader, len(self.edges_read)
        exits = self.read_block(block, args)
        while True:
            read_here = Counter(self.edges_read[first_edge:])
            ready = [label for label in exits if label in self.blocks and read_here[label] == self.edges_to[label]]
            if not ready:
                break
            reached, passed = exits.pop(ready[0])
            following = self.blocks[ready[0]]
            if exits:
                others = exits
                exits = reader.fork(reached, lambda: self.enter(following, passed), lambda: others)
            else:
                exits = self.read_block(following, passed)
        return exits

    def read_block(self, block: RawBlock, args: Sequence[Item]) -> Exits:
        reader = self.reader
        reader.names.update(zip(block.params, args))
        for op in block.ops:
            if op.name in _LEAVES:
                return {_OUT: (TRUE, reader.guarded(op, reader.items))}
            if op.name in ("cf.br", "cf.cond_br"):
                return reader.guarded(op, self.branch)
            reader.read(op)
        return {_OUT: (TRUE, [])}

    def branch(self, op: RawOp) -> Exits:
        item = self.reader.item

        def take(label: str, args: str) -> Exits:
            self.edges_read.append(label)
            passed = [item(name.strip()) for name in args.split(",") if name.strip()]
            if self.edges_to[label] == 1 and op.name == "cf.cond_br":
                return self.enter(self.blocks[label], passed)
            return {label: (TRUE, passed)}

        edges = _SUCCESSOR.findall(op.text)
        if op.name == "cf.br":
            return take(*edges[0])
        self.reader.b.loc = self.reader.location(op)
        return self.reader.fork(flatten([item(op.operands[0])])[0], *(lambda edge=edge: take(*edge) for edge in edges))
