"""NVIDIA's GPUs by their architecture, for work that has no device to ask."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from bevel.errors import BevelError

# Of one multiprocessor. The other chips have 100, and the driver keeps 1 for each block.
_SHARED_KIB = {80: 164, 87: 164} | dict.fromkeys((90, 100, 101, 103, 107, 110), 228)
_STAND_IN = "sm_89"  # libraries choose modest, portable tiles for it


class Card(NamedTuple):
    capability: int

    def __str__(self) -> str:
        return f"sm_{self.capability}"

    def shared_bytes(self, resident_blocks: int = 1) -> int:
        return 1024 * (_SHARED_KIB.get(self.capability, 100) // resident_blocks - 1)

    @property
    def resident_threads(self) -> int:
        """Of one multiprocessor."""
        return 2048 if self.capability in (80, 90, 100, 103) else 1536


def card_named(name: str) -> Card:
    found = re.fullmatch(r"sm_(\d{2,3})a?", name)
    if found is None or int(found[1]) < 80:
        raise BevelError("bad-setting", f"Bevel cannot compile for `{name}`", hint="it needs sm_80 or later")
    return Card(int(found[1]))


def stand_in_card() -> Card:
    """The one that the stand-ins present."""
    return card_named(os.environ.get("BEVEL_GPU", "").strip() or _STAND_IN)
