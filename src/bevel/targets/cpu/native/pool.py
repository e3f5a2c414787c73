"""The native launcher and its threads (`pool.ll`, `python.ll` and `faults.ll`), as seen from Python.

PyTorch's OpenMP threads spin for a while after each of its ops, and would take cores from a second pool. So where
that team exists, launches borrow it; elsewhere, and in a forked child, they use Bevel's own threads.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import sys
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_void_p
from importlib import resources
from pathlib import Path
from typing import Any

from bevel.runtime import cache
from bevel.runtime.threads import thread_count
from bevel.targets.cpu.machine import cpu_named
from bevel.targets.cpu.native import jit

OUT_OF_MEMORY = -2
FAULT = -1  # in place of a report's number
MAX_WAITING = 1024  # programs that `bevel_spin` will give a thread each
_OPENMP_FUNCTIONS = ("omp_get_thread_num", "omp_get_max_threads", "GOMP_parallel")  # as `bevel_use` takes them
FOR_PROGRAMS = ("bevel_spin", "bevel_poll", "bevel_report")
_FORKED_WITHOUT_EXEC = 0x40  # a bit of the flags in /proc/self/stat
_PAUSE_SOFT = 1
_PC_OFFSETS = {"x86_64": 168, "aarch64": 440}  # in Linux's `ucontext_t`


class Pool:
    def __init__(self) -> None:
        cpu = cpu_named("native")
        _, code = cache.fetch(["pool", repr(cpu), jit.version()], lambda: ({}, jit.to_object(_source(), cpu)))
        exports = "bevel_init", "bevel_use", "bevel_catch_faults", "bevel_launch", "bevel_call_python", *FOR_PROGRAMS
        self.library = jit.link(code, exports, {})
        self.library.tracker.detach()  # workers may be inside this code until the process ends
        self.launch = self._function("bevel_launch", c_int, c_void_p, c_char_p)
        self.may_borrow = not _is_forked()
        self.failures: dict[int, BaseException] = {}  # what stopped a launch, under the address of its arguments
        self._keep = self.failures.__setitem__
        self._start(threading.main_thread().ident or 0)
        if sys.platform == "linux" and (offset := _PC_OFFSETS.get(platform.machine())):
            self._function("bevel_catch_faults", None, c_int64)(offset)
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def _function(self, name: str, *types: Any) -> Callable[..., Any]:
        return ctypes.CFUNCTYPE(*types)(self.library[name])

    def _start(self, main_thread: int) -> None:
        self._function("bevel_init", None, c_int64, c_void_p)(main_thread, id(self._keep))
        self.use(thread_count(), None)

    def use(self, threads: int, openmp: ctypes.CDLL | None) -> None:
        self.threads, self.openmp = threads, openmp
        functions = [openmp and getattr(openmp, name) for name in _OPENMP_FUNCTIONS]
        self._function("bevel_use", None, c_int64, c_void_p, c_void_p, c_void_p)(threads, *functions)

    def look_for_openmp(self) -> None:
        if self.may_borrow and self.openmp is None:
            with contextlib.suppress(OSError):
                self.use(self.threads, ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD))

    def _before_fork(self) -> None:
        """A child would wait for ever on an OpenMP team that we may have started, so let the team go first."""
        if self.openmp is not None and hasattr(self.openmp, "omp_pause_resource_all"):
            self.openmp.omp_pause_resource_all(_PAUSE_SOFT)

    def _after_fork(self) -> None:
        self.may_borrow = False
        self._start(threading.get_ident())


def _source() -> str:
    parts = (resources.files(__package__).joinpath(f"{name}.ll") for name in ("pool", "python", "faults"))
    return "".join(part.read_text("ascii") for part in parts)


def _is_forked() -> bool:
    """Whether this process may have inherited a dead OpenMP team from before Bevel was imported."""
    try:
        return bool(int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, ValueError, IndexError):
        return True


_first_use = threading.Lock()
_new_pool = functools.cache(Pool)
os.register_at_fork(before=_first_use.acquire, after_in_parent=_first_use.release, after_in_child=_first_use.release)


def the_pool() -> Pool:
    with _first_use:
        return _new_pool()
