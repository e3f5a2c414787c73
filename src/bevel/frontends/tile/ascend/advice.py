"""What the dialect says to steer TileLang's scheduler. It is checked, and changes no result."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from bevel.frontends.tile.ascend.cores import core
from bevel.frontends.tile.ascend.memories import MEMORIES
from bevel.frontends.tile.values.buffers import GLOBAL, Buffer
from bevel.frontends.tile.values.tracing import fault

# Statements take effect in order, so what orders the pipes of one core has nothing left to do.
ACCEPTED = """ascend_pipe_barrier ascend_set_flag ascend_wait_flag ascend_get_buf ascend_rls_buf ascend_threadfence
    assume_conflict assume_no_conflict"""
_VERSION_MODES = ("auto", "iteration", "counter", "write_counter")


def _check_choice(what: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise fault("bad-argument", f"{what} cannot be {value!r}", f"choose among {', '.join(map(repr, choices))}")


def check_count(what: str, value: Any, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise fault("bad-argument", f"{what} must be a constant integer of at least {least}, not {value!r}")


def _check_on_chip(what: str, buffer: Any) -> None:
    core(what)
    if not isinstance(buffer, Buffer) or buffer.space == GLOBAL:
        raise fault("not-a-buffer", f"{what} takes on-chip buffers, not {buffer!r}")


def annotate_buffer_versions(buffer_versions_map: Mapping[Any, Any]) -> None:
    """For each buffer a number of versions, a mode, or both as a pair."""
    for buffer, wish in buffer_versions_map.items():
        _check_on_chip("`T.annotate_buffer_versions`", buffer)
        is_pair = isinstance(wish, tuple) and len(wish) == 2
        count, mode = wish if is_pair else (1, wish) if isinstance(wish, str) else (wish, "auto")
        check_count(f"the number of versions of `{buffer.name}`", count, 1)
        _check_choice(f"the mode of the versions of `{buffer.name}`", mode, _VERSION_MODES)


def annotate_buffer_addresses(buffer_addresses: Mapping[Any, Any]) -> None:
    """Buffers may not overlap, so where they lie changes no result."""
    for buffer, address in buffer_addresses.items():
        _check_on_chip("`T.annotate_buffer_addresses`", buffer)
        check_count(f"the address of `{buffer.name}`", address, 0)


def annotate_manual_multi_buffer(*items: Any) -> None:
    for item in items:
        for buffer, count in item.items() if isinstance(item, Mapping) else [(item, 1)]:
            _check_on_chip("`T.annotate_manual_multi_buffer`", buffer)
            check_count(f"the number of versions of `{buffer.name}`", count, 1)


def annotate_unlimit_memory(*scopes: str) -> None:
    for scope in scopes:
        _check_choice("a memory of `T.annotate_unlimit_memory`", scope, tuple(MEMORIES))


def set_hf32_mode(mode: str | None = None) -> None:
    """It allows float32 matmuls to lose precision. Bevel keeps it."""
    _check_choice("the mode of `T.set_hf32_mode`", mode, (None, "nearest_zero", "nearest_even"))


def set_mmad_direction(direction: str) -> None:
    _check_choice("the direction of `T.set_mmad_direction`", direction, ("m", "n"))


def Task(latency: int | None = None, ii: int | None = None) -> contextlib.nullcontext[None]:
    if ii is not None:
        check_count("`ii` of `T.Task`", ii, 1)
    if latency is not None:
        check_count("`latency` of `T.Task`", latency, ii or 0)
    return contextlib.nullcontext()


def PerCoreTask() -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()
