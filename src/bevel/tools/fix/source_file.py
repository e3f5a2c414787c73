"""Reads and writes a Python file, keeping its encoding, its byte-order mark and its line ends."""

from __future__ import annotations

import ast
import functools
import io
import re
import tokenize
import warnings
from pathlib import Path

from bevel.errors import BevelError, Location
from bevel.runtime.files import replacing

_IGNORE = re.compile(r"#\s*bevel:\s*ignore(?:\[([^\]]*)\])?")

_TRITON = re.compile(rb"^[ \t]*(from|import)\b[^#\r\n]*\b(triton|tl)\b|\b(triton\.(jit|language)\b|tl\.\w+\()", re.M)


class NotTriton(BevelError):
    """A file that does not parse, but whose text shows no sign of a kernel."""


def parse(text: bytes) -> ast.Module:
    """Of UTF-8 text, whatever encoding it declares."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(_with_newlines(text))


def _with_newlines(text: bytes) -> str:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n").decode()


class SourceFile:
    """`text` is in UTF-8, since the columns of a syntax tree count its bytes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.raw = path.read_bytes()
        except OSError as error:
            raise BevelError("unreadable-file", f"`{path}` cannot be read: {error.strerror}") from None
        try:
            self.encoding, _ = tokenize.detect_encoding(iter(self.raw.splitlines(keepends=True)).__next__)
            self.text = self.raw.decode(self.encoding).encode()
            self.module = parse(self.text)
        except (SyntaxError, ValueError, LookupError, RecursionError, MemoryError) as error:
            text = self.raw.replace(b"\0", b"").replace(b"\r", b"\n")  # UTF-16 is full of zeros
            kind = BevelError if _TRITON.search(text) else NotTriton
            line, column = getattr(error, "lineno", None), getattr(error, "offset", None)
            cause = getattr(error, "msg", error) or "it nests too deeply"
            message = f"`{path}` does not parse, and was skipped: {cause}"
            raise kind("syntax", message, Location(str(path), line, column or 0) if line else None) from None

    @functools.cached_property
    def comments(self) -> dict[int, tuple[int, bytes]]:
        """The column and the text of each line's comment."""
        tokens = tokenize.generate_tokens(io.StringIO(_with_newlines(self.text)).readline)
        return {
            token.start[0]: (len(token.line[: token.start[1]].encode()), token.string.encode())
            for token in tokens
            if token.type == tokenize.COMMENT
        }

    @property
    def ignored_lines(self) -> frozenset[int]:
        comments = self.comments if b"bevel:" in self.text else {}
        marks = {line: _IGNORE.search(comment.decode()) for line, (_, comment) in comments.items()}
        return frozenset(line for line, mark in marks.items() if mark and "fix" in re.split(r"\W+", mark[1] or "fix"))

    def encoded(self, text: bytes) -> bytes:
        if self.text.decode().encode(self.encoding) != self.raw:
            message = f"`{self.path}` was skipped: writing it in {self.encoding} would change other characters"
            raise BevelError("encoding", message, hint="save it as UTF-8")
        return text.decode().encode(self.encoding)

    def write(self, data: bytes) -> None:
        try:
            with replacing(self.path, data):
                if self.path.read_bytes() != self.raw:
                    raise OSError(0, "it changed while it was being fixed")
        except OSError as error:
            raise BevelError("unwritable-file", f"`{self.path}` cannot be written: {error.strerror}") from None
