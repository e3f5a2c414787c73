"""What stock Triton would say of a kernel on a card. Its NVIDIA backend needs no device."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import signal
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler.errors import CompilationError
from triton.runtime.errors import PTXASError

from bevel.frontends.triton import internals
from bevel.frontends.triton.stages import Compiled
from bevel.runtime import cache
from bevel.runtime.cards import Card

# How far to compile. Each takes several times as long as the one before.
Depth = Literal["options", "front end", "shared memory", "binary"]
_SIGACTION_BYTES = 256  # more than any C library needs
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "clc")


class Answer(NamedTuple):
    refusal: str = ""
    is_skipped_by_tuners: bool = False
    line: str = ""  # of source, that the refusal is about
    shared: int = 0


def answer(kernel: Compiled, card: Card, depth: Depth, config: Mapping[str, Any]) -> Answer:
    """The options in `config` replace the kernel's own."""
    options = {name: config.get(name, getattr(kernel.metadata, name)) for name in _OPTIONS}
    if depth == "options":
        return _compile(kernel.src, card, depth, options)
    key = ["stock", triton.runtime.cache.triton_key(), kernel.src.hash(), str(card), depth, repr(options)]
    return Answer(**cache.fetch(key, lambda: (_compile(kernel.src, card, depth, options)._asdict(), b""))[0])


def _compile(src: Any, card: Card, depth: Depth, chosen: dict[str, Any]) -> Answer:
    backend = CUDABackend(GPUTarget("cuda", card.capability, 32))
    try:
        options = backend.parse_options({**chosen, "sanitize_overflow": False})
        with warnings.catch_warnings(action="ignore"):  # they were given the first time
            return Answer(shared=0 if depth == "options" else _shared_bytes(src, backend, options, depth))
    except CompilationError as error:
        while isinstance(error.__cause__, CompilationError):
            error = error.__cause__
        lines = (error.src or "").splitlines()[getattr(error.node, "lineno", 0) - 1 :]
        return Answer(str(error.__cause__ or error.error_message), line="".join(lines[:1]).strip())
    except PTXASError as error:
        reasons = [line for line in str(error).splitlines() if line.startswith("ptxas") and "error" in line]
        return Answer((reasons or ["ptxas fails"])[0].rpartition("error")[2].strip(" :"), is_skipped_by_tuners=True)
    except (AssertionError, ValueError, RuntimeError) as error:
        return Answer(str(error).partition("\n")[0])


@contextlib.contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """MLIR's pass manager leaves LLVM's handlers behind. After a Ctrl-C, those turn a wild address into a hang."""
    sigaction = ctypes.CDLL(None).sigaction
    actions = {number: ctypes.create_string_buffer(_SIGACTION_BYTES) for number in signal.Signals}
    for number, action in actions.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in actions.items():
            sigaction(number, action, None)


@_keeping_signal_handlers()
def _shared_bytes(src: Any, backend: Any, options: Any, depth: Depth) -> int:
    module, _context = internals.run_front_end(src, backend, options)
    stages, metadata = dict[str, Any](), {"target": backend.target, **dataclasses.asdict(options)}
    backend.add_stages(stages, options, src.language)
    for name, stage in stages.items() if depth != "front end" else ():
        module = stage(module, metadata)
        if name == "ttgir" and depth == "shared memory":
            return internals.shared_bytes(module, backend.target.arch, options)
    return int(metadata.get("shared", 0))
