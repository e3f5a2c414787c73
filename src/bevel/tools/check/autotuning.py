"""Triton's autotuners under `check`. Each config is tried on the same memory, which is then put back.

The launch itself takes the config that leaves most memory unwritten, since a GPU may pick any.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner

from bevel.driver import tuning
from bevel.driver.debug.launcher import trials
from bevel.driver.launch import Attempt
from bevel.errors import calling_line
from bevel.frontends.triton.autotune import alike
from bevel.frontends.triton.options import is_host
from bevel.ir.types import Array
from bevel.runtime.tensors import view_of
from bevel.tools.check import unwritten
from bevel.tools.check.findings import Finding, Related
from bevel.tools.check.launching import Written
from bevel.tools.check.refusals import Candidate
from bevel.tools.check.shadow import Argument

Bytes = dict[tuple[int, int], Array]  # by their start and their count
# As in Triton's own cache, a key's first launch decides which configs survive pruning.
_pruned: weakref.WeakKeyDictionary[Any, dict[Hashable, list[Any]]] = weakref.WeakKeyDictionary()
trials.add((__name__, "_try_each"))


@dataclass
class Search:
    """One launch of an autotuned kernel. The checker tells it of each launch in it, and of what that will write."""

    tuner: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    config: Any = None  # the one on trial
    is_repeat: bool = False  # of a trial, so it has nothing new to report
    attempts: list[Attempt] = field(default_factory=list)
    written: dict[tuple[int, int], Written] = field(default_factory=dict)
    original: Bytes = field(default_factory=dict)

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        return dict(zip(self.tuner.arg_names, self.args)) | self.kwargs

    def save(self, memory: Written) -> None:
        if self.config is not None and memory[:2] not in self.original:
            self.original[memory[:2]] = unwritten.bytes_at(*memory[:2]).copy()
        if memory.stores:
            self.written[memory[:2]] = memory

    def save_arguments(self) -> None:
        """A hook may change any."""
        for name, value in self.named.items():
            if (argument := Argument.of(name, value)).view and (region := argument.region(value, False)).span:
                self.save(Written(region.start, region.span, name, ()))

    def contents(self) -> Bytes:
        return {place: unwritten.bytes_at(*place).copy() for place in self.written}

    @contextlib.contextmanager
    def trying(self, config: Any, is_repeat: bool = False) -> Iterator[dict[str, Any]]:
        """Gives what the hooks take."""
        tuner, histories = self.tuner, [(x, unwritten.history_of(x)) for x in self.named.values()]
        self.config, self.is_repeat = config, is_repeat
        if config.pre_hook or tuner.user_defined_pre_hook or tuner.reset_to_zero or tuner.user_defined_post_hook:
            self.save_arguments()
        try:
            yield self.named | config.all_kwargs()
        finally:
            self.config, self.is_repeat = None, False
            _put(self.original)
            for tensor, history in histories:
                if history:
                    unwritten.track(tensor, history)

    def launch(self, named: dict[str, Any], reset_only: bool) -> Bytes:
        if self.config.pre_hook:
            self.config.pre_hook(named)
        self.tuner.pre_hook(named, **{"reset_only": True} if reset_only else {})
        self.tuner.fn.run(*self.args, **self.kwargs, **self.config.all_kwargs())
        return self.contents()

    def repeat(self, config: Any, after: Bytes) -> Bytes:
        with self.trying(config, is_repeat=True) as named:
            _put(after)
            return self.launch(named, reset_only=True)


class Checker(Protocol):
    settings: Any
    searches: list[Search]
    tuned: dict[Hashable, Any]

    def record(self, findings: Iterable[Finding]) -> None: ...
    def skip(self, what: str, kernel: str) -> None: ...
    def ask_triton(self, candidates: Sequence[Candidate]) -> None: ...


def _put(contents: Bytes) -> None:
    for place, data in contents.items():
        if not np.array_equal(memory := unwritten.bytes_at(*place), data):  # it may be read-only
            memory[:] = data


def _changed(one: Bytes, other: Bytes, original: Bytes) -> list[tuple[int, int]]:
    """What `one` leaves unwritten is no part of its result."""

    def differs(place: tuple[int, int]) -> bool:
        data, pairs = one.get(place, original[place]), place[1] // 2
        changes = data != other[place]
        changes[: 2 * pairs] &= ~unwritten.pairs_in(data).repeat(2)
        return bool(changes.any())

    return list(filter(differs, other))


def _side_effects(search: Search, config: Any, alone: Bytes, leftovers: Bytes) -> Iterator[Finding]:
    """Compares one launch with the same launch after the timing runs."""
    if all(np.array_equal(data, search.original[place]) for place, data in leftovers.items()):
        return
    tuned = search.repeat(config, leftovers)
    if _changed(alone, tuned, search.original):  # perhaps only because the kernel has since been compiled
        for place in _changed(search.repeat(config, {}), tuned, search.original):
            (first, *others), name = search.written[place].stores, search.written[place].name
            related = [Related(store, "this writes it too") for store in others]
            related += [Related(at, "the kernel is tuned for this launch") for at in filter(None, [calling_line()])]
            message = f"the autotuner's timing runs change what this leaves in {name}"
            yield Finding("tuning-side-effect", first, search.attempts[-1].source.kernel.name, message, related=related)


def _try_each(search: Search, groups: list[list[Any]], checker: Checker) -> Any:
    """Returns the config for the launch itself."""
    best, candidates, leftovers = None, list[Candidate](), Bytes()
    for group in groups:
        config, count = max(group, key=lambda config: config.num_warps), len(search.attempts)
        with contextlib.suppress(CompileTimeAssertionFailure), search.trying(config) as named:
            result = search.launch(named, reset_only=False)
            search.tuner.post_hook(named, exception=None)
            for place, data in search.contents().items():
                kept = leftovers.setdefault(place, search.original[place].copy())
                np.copyto(kept, data, where=data != search.original[place])
            blank = sum(np.count_nonzero(unwritten.pairs_in(data)) for data in result.values())
            best = best if best and best[0] >= blank else (blank, config, result)
            candidates += [Candidate(x, each.all_kwargs()) for x in search.attempts[count:][:1] for each in group]
        if best and not checker.settings.all_configs and group is not groups[-1]:
            checker.skip("the autotune configs after the first", search.tuner.base_fn.__name__)
            candidates = []
            break
    if best is None:
        return groups[0][0]
    checker.ask_triton(candidates)
    checker.record(_side_effects(search, *best[1:], leftovers))
    return best[1]


def _form(value: Any) -> Hashable:
    """What makes a launch's shapes new."""
    if isinstance(value, tuple | list):
        return tuple(map(_form, value))
    return view_of(getattr(value, "base", None) if hasattr(value, "block_shape") else value) or (
        value if isinstance(value, int | str) else None
    )


def _config_for(search: Search, checker: Checker) -> Any:
    tuner, named = search.tuner, search.named
    dtypes = (str(x.dtype) for x in named.values() if hasattr(x, "dtype"))
    key, known = (*(named.get(name) for name in tuner.keys), *dtypes), _pruned.setdefault(tuner, {})
    if is_first := key not in known:
        tuner.nargs = dict(zip(tuner.arg_names, search.args))
        with tuning.trying("all"):
            known[key] = tuner.prune_configs(search.kwargs)
    if (shapes := (tuner, key, _form(list(named.values())))) not in checker.tuned:
        if (graphs := sys.modules.get("bevel.tools.standins.capture")) and graphs.state.recorder:
            checker.skip("other autotune configs, inside a CUDA graph", tuner.base_fn.__name__)
            return known[key][0]  # the graph would replay the trials too
        checker.tuned[shapes] = _try_each(search, alike(known[key], tuner.arg_names), checker)
    if is_first and len(known[key]) > 1:
        tuner.pre_hook(named | checker.tuned[shapes].all_kwargs(), reset_only=True)
    return checker.tuned[shapes]


def _run(current: Callable[[], Any], own: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    with current() as checker:
        configs = tuner.configs
        if not checker or len(configs) < 2 or kwargs.get("warmup") or not is_host(driver.active.get_current_target()):
            return own(tuner, *args, **kwargs)
        checker.searches.append(search := Search(tuner, args, kwargs))
        try:
            tuner.configs = [_config_for(search, checker)]  # so that it times nothing, and stores no choice
            return own(tuner, *args, **kwargs)
        finally:
            tuner.configs = configs
            checker.searches.pop()


@functools.cache
def install(current: Callable[[], contextlib.AbstractContextManager[Checker | None]]) -> None:
    """Libraries derive tuners of their own from Triton's."""

    def wrap(cls: Any, /, **_: object) -> None:
        if own := vars(cls).get("run"):
            cls.run = functools.wraps(own)(lambda *args, **kwargs: _run(current, own, *args, **kwargs))
        for derived in cls.__subclasses__():
            wrap(derived)

    wrap(Autotuner)
    Autotuner.__init_subclass__ = classmethod(wrap)
