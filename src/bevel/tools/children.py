"""Python processes that the program starts get the stand-ins too, and are checked if it is.

They find `startup/sitecustomize.py` on their path, and learn the rest from one variable.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import subprocess
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from bevel.runtime.workers import INHERITANCE

_STARTUP = str(Path(__file__).with_name("startup"))
_COPIED = (INHERITANCE, "BEVEL_TARGET", "BEVEL_GPU")


def inheritance() -> dict[str, Any]:
    """What this process's children will be told, which at first is what it was told itself."""
    return dict(json.loads(os.environ.get(INHERITANCE) or "{}"))


def _add_startup(environment: MutableMapping[str, str]) -> None:
    if _STARTUP not in (folders := environment.get("PYTHONPATH", "").split(os.pathsep)):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, *folders]))


@functools.cache
def _follow_new_environments() -> None:
    """A child that is given an environment of its own would slip away."""
    popen: Any = subprocess.Popen
    own = popen.__init__

    @functools.wraps(own)
    def start(*args: Any, env: Mapping[str, str] | None = None, **kwargs: Any) -> None:
        if env is not None and inheritance():
            env = {name: os.environ[name] for name in _COPIED if name in os.environ} | dict(env)
            _add_startup(env)
        own(*args, **kwargs, **{} if env is None else {"env": env})

    popen.__init__ = start


def hand_down(**facts: Any) -> None:
    os.environ[INHERITANCE] = json.dumps(inheritance() | facts)
    _add_startup(os.environ)
    _follow_new_environments()


@contextlib.contextmanager
def handing_down(**facts: Any) -> Iterator[None]:
    before = inheritance()
    hand_down(**facts)
    try:
        yield
    finally:
        after = {name: x for name, x in inheritance().items() if name not in facts}
        os.environ[INHERITANCE] = json.dumps(after | {name: before[name] for name in facts if name in before})
        if not inheritance():
            rest = [x for x in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if x and x != _STARTUP]
            os.environ.update({"PYTHONPATH": os.pathsep.join(rest)} if rest else {})
            del os.environ[INHERITANCE]
