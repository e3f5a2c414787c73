"""Reads TTIR in which some `tt.print` ops stand for marks."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from bevel.driver.debug.marks import MARK, Site
from bevel.frontends.triton import compat
from bevel.frontends.triton.ascend.cores import resolve_cores
from bevel.frontends.triton.generic_form import respelled
from bevel.frontends.triton.reader import Reader, polled_loads
from bevel.frontends.triton.syntax import Module, RawBlock, RawOp
from bevel.frontends.triton.windows import Item, flatten
from bevel.ir.nodes import Kernel, Region


def read_marked(text: str, sites: Mapping[str, Site]) -> Kernel:
    module = respelled(Module(text, "<ttir>"))
    kernel = _MarkReader(module, sites).kernel()
    if polled := polled_loads(kernel):
        (reader := _MarkReader(module, sites)).polled = polled
        kernel = reader.kernel()
    return resolve_cores(kernel)


class _MarkReader(Reader):
    def __init__(self, module: Module, sites: Mapping[str, Site]) -> None:
        super().__init__(module, compat.first_column())
        self.sites, self.is_in_combiner = sites, False
        self.poisoned: set[tuple[str, str]] = set()  # by function: what Triton gives a counter after its loop

    def region(self, blocks: list[RawBlock], like: Sequence[Item]) -> Region:
        """A combiner runs once for each element, so only its breakpoints are marked."""
        was, self.is_in_combiner = self.is_in_combiner, True
        region = super().region(blocks, like)
        self.is_in_combiner = was
        return region

    def _results(self, op: RawOp) -> Sequence[Item]:
        if op.name == "ub.poison":
            self.poisoned.add((self.active[-1], op.results[0]))
        if op.name != "tt.print" or (site := self.sites.get(self.module.first_string(op.text))) is None:
            return super()._results(op)
        if site.stops or not self.is_in_combiner:
            gone = [k for k, name in enumerate(op.operands) if (self.active[-1], name) in self.poisoned]
            names = {name: show for name, show in site.names.items() if getattr(show, "operand", None) not in gone}
            operands = [flatten([item])[0] for item in self.items(op)]
            self.b.emit(MARK, operands, {"site": dataclasses.replace(site, names=names)})
        return []
