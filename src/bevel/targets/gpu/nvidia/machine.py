"""The NVIDIA GPU that code is made for."""

from __future__ import annotations

from bevel.runtime.cards import Card, card_named
from bevel.targets.gpu.machine import WARP

WARP_GROUP = 4 * WARP
MAX_REGISTERS_PER_THREAD = 255
DEFAULT_ARCH = "sm_90"  # where there is no device to ask


class Gpu(Card):
    @property
    def arch(self) -> str:
        """From Hopper on, the `a` admits the chip's own instructions, which a user's inline PTX may hold."""
        return f"sm_{self.capability}{'a' * (self.capability >= 90)}"

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def multiprocessors(self) -> int:
        """Of the usual card. Only cost models ask."""
        return 108 if self.capability < 90 else 132


def gpu_named(arch: str) -> Gpu:
    """Options that were made for another target name no GPU, and get the default."""
    return Gpu(*card_named(arch if arch.startswith("sm_") else DEFAULT_ARCH))
