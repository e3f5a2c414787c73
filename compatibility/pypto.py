"""PyPTO Pro's own self-checking programs, from a checkout of its repository."""

import re
from pathlib import Path

_PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
_CHECKS = re.compile(r"\bassert")


def examples(checkout: Path) -> dict[str, str]:
    """The docs' programs that launch a kernel and check its result, by page and number. Each is a whole script."""
    docs, found = checkout / "docs" / "zh" / "pypto_pro", {}
    for page in sorted(docs.rglob("*.md")):
        blocks = _PYTHON_BLOCK.findall(page.read_text(encoding="utf-8"))
        whole = [
            x for x in blocks if "import pypto_pro" in x and "@pl.jit" in x and _CHECKS.search(x) and "torch." in x
        ]
        name = page.relative_to(docs).with_suffix("").as_posix()
        found |= {f"{name}-{number}": script for number, script in enumerate(whole, 1)}
    return found
