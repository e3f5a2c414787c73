"""`# bevel: ignore[kind, ...]`, on any line of the statement at a finding, at its callers or at its related places."""

from __future__ import annotations

import functools
import io
import linecache
import re
import tokenize

from bevel.errors import Location, call_chain

_COMMENT = re.compile(r"\bbevel:\s*ignore\b(?:\s*\[([^\]]*)\])?")
_EVERY_KIND = "*"


def is_ignored(kind: str, place: Location | None) -> bool:
    kinds = (_ignored("".join(linecache.getlines(x.file))).get(x.line, ()) for x in call_chain(place))
    return any(kind in some or _EVERY_KIND in some for some in kinds)


@functools.lru_cache(maxsize=64)
def _ignored(text: str) -> dict[int, set[str]]:
    by_line: dict[int, set[str]] = {}
    kinds, first = set[str](), None
    try:
        for token in tokenize.generate_tokens(io.StringIO(text).readline) if "bevel:" in text else ():
            if token.type == tokenize.COMMENT and first and (found := _COMMENT.search(token.string)):
                kinds.update((found[1] or _EVERY_KIND).replace(",", " ").split())
            elif token.type == tokenize.NEWLINE:
                by_line.update(dict.fromkeys(range(first or 0, token.end[0] + 1) if first and kinds else (), kinds))
                kinds, first = set(), None
            elif token.type not in (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT):
                first = first or token.start[0]
    except (tokenize.TokenError, SyntaxError):
        pass  # the file has changed since it was loaded; keep what was read
    return by_line
