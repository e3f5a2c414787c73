"""Names for compiled code, in perf and in gdb. Neither is told anything unless it is wanted."""

from __future__ import annotations

import contextlib
import os
import re
import struct
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bevel.errors import BevelError, printable

_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")  # of a 64-bit ELF file
_SYMBOL_TABLE, _FUNCTION = 2, 2
_mapped: list[tuple[str, object]] = []  # each text in perf's map, and its code, whose addresses must not be used again


def wanted() -> set[str]:
    """BEVEL_SYMBOLS names them, or Python writes perf's map itself, or a debugger is attached."""
    tools = set((setting := os.environ.get("BEVEL_SYMBOLS", "")).replace(",", " ").split())
    if not tools <= {"perf", "gdb"}:
        raise BevelError("bad-setting", f"BEVEL_SYMBOLS is `{setting}`", hint="set it to perf, gdb or perf,gdb")
    if "perf" in sys._xoptions or os.environ.get("PYTHONPERFSUPPORT", "0") not in ("", "0"):
        tools.add("perf")
    with contextlib.suppress(OSError):
        if re.search(rb"TracerPid:\s*[1-9]", Path("/proc/self/status").read_bytes()):
            tools.add("gdb")
    return tools if sys.platform == "linux" else set()


def mangled(*path: str) -> str:
    """As C++ spells `bevel::name`. It cannot clash with a function that the kernel calls."""
    parts = (re.sub(r"\W", "_", part).encode() for part in ("bevel", *path))
    return f"_ZN{''.join(f'{len(part)}{part.decode()}' for part in parts)}E"


def _tables(code: bytes) -> tuple[int, int]:
    """Where the headers of the symbol table and of its strings are."""
    (first,), (count,) = struct.unpack_from("<Q", code, 0x28), struct.unpack_from("<H", code, 0x3C)
    headers = range(first, first + count * _SECTION.size, _SECTION.size)
    table = next(at for at in headers if _SECTION.unpack_from(code, at)[1] == _SYMBOL_TABLE)
    return table, headers[_SECTION.unpack_from(code, table)[6]]


def _functions(code: bytes) -> Iterator[tuple[int, str, int, int]]:
    """Where each one's entry is, its name, its offset in the code, and its size."""
    (start, length), (strings, _) = (_SECTION.unpack_from(code, header)[4:6] for header in _tables(code))
    for at in range(start, start + length, _SYMBOL.size):
        name, kind, _, section, offset, size = _SYMBOL.unpack_from(code, at)
        if kind & 15 == _FUNCTION and section:
            yield at, code[strings + name : code.index(0, strings + name)].decode(), offset, size


def renamed(code: bytes, names: Mapping[str, str]) -> bytes:
    """The object file, with a longer table of strings at its end."""
    _, header = _tables(code)
    start, length = _SECTION.unpack_from(code, header)[4:6]
    result, strings = bytearray(code), code[start : start + length]
    for at, name, _, _ in _functions(code):
        if name in names:
            struct.pack_into("<I", result, at, len(strings))
            strings += names[name].encode() + b"\0"
    struct.pack_into("<QQ", result, header + 24, len(result), len(strings))
    return bytes(result + strings)


def tell_perf(code: bytes, library: Any, export: str, names: Mapping[str, tuple[str, ...]]) -> None:
    """`export` is any function whose address the library knows."""
    functions = {name: (offset, size) for _, name, offset, size in _functions(code)}
    base = library[export] - functions[export][0]
    text = "".join(
        f"{base + offset:x} {size:x} {printable('::'.join(('bevel', *names.get(name, [name]))))}\n"
        for name, (offset, size) in functions.items()
    )
    try:
        _append(text)
    except OSError as error:
        raise BevelError("bad-file", f"cannot write perf's map `{error.filename}`: {error.strerror}") from None
    _mapped.append((text, library))


def _append(text: str) -> None:
    """perf looks only here. Others can write to the folder, so a link is not followed."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
    with open(os.open(f"/tmp/perf-{os.getpid()}.map", flags, 0o600), "w", encoding="utf-8") as file:
        file.write(text)


def _map_for_child() -> None:
    if _mapped:
        with contextlib.suppress(OSError):
            _append("".join(text for text, _ in _mapped))


os.register_at_fork(after_in_child=_map_for_child)
