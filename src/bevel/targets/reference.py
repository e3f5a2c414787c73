"""The reference target: the interpreter, on the IR as the front end gave it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bevel.ir.interpreter import interpret
from bevel.passes.ptx.expansion import without_ptx
from bevel.passes.runner import Options
from bevel.runtime.arguments import Packer
from bevel.runtime.program import Launch, Source, Target


def _prepare(source: Source, names: Sequence[str], options: Options) -> Launch:
    kernel = without_ptx(source.kernel)
    packer = Packer([param.dtype for param in kernel.params], names)

    def launch(x: int, y: int, z: int, args: Sequence[Any], stream: int | None = None) -> None:
        interpret(kernel, packer.for_interpreter(x, y, z, args))

    return launch


TARGET = Target("reference", (), _prepare, None)
