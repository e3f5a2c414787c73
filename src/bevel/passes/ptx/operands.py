"""How the operands and results of inline PTX lie in the registers that its LLVM-style constraints name."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bevel.errors import BevelError
from bevel.ir.nodes import Op, Value

COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")
OPERAND = re.compile(r"\$(?:(\d+)|\{(\d+)(?::\w)?\}|\$)")
REGISTER_BITS = {"b": 1, "c": 16, "h": 16, "r": 32, "l": 64, "N": 64, "f": 32, "d": 64}
IMMEDIATES = ("n", "i")


def packed(values: Sequence[Value], pack: int) -> list[range]:
    """Which values share each register. Those narrower than a word are packed into words, as Triton packs them."""
    sizes = [(first, min(pack, max(4 // values[first].dtype.size, 1))) for first in range(0, len(values), pack)]
    return [range(at, at + size) for first, size in sizes for at in range(first, first + pack, size)]


def constraints(op: Op, outputs: int, inputs: int) -> list[str]:
    """One for each register. A number ties an operand to that result."""
    given = [text.strip() for text in op.attrs["constraints"].split(",")]
    given = [text for text in given if text and not text.startswith("~")]
    letters = [text.lstrip("=&") for text in given]
    for_inputs = {*REGISTER_BITS, *IMMEDIATES, *map(str, range(outputs))}
    is_valid = all(x in REGISTER_BITS for x in letters[:outputs]) and all(x in for_inputs for x in letters[outputs:])
    if not is_valid or [text.startswith("=") for text in given] != [True] * outputs + [False] * inputs:
        message = f"the constraints `{op.attrs['constraints']}` do not fit {outputs} results and {inputs} operands"
        kinds = ", ".join(REGISTER_BITS)
        hint = f"a result is `=` and one of {kinds}; an operand is one of those, n, or a result's number"
        raise BevelError("bad-inline-ptx", message, op.loc, hint)
    return letters
