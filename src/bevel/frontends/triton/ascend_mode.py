"""Whether Triton-Ascend's dialect is on, and for which chip."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Mode:
    is_offered: bool = False  # the script may yet turn it on
    is_on: bool = False
    uses_npu: bool = False  # the script is written for an NPU, and not merely compiled for one
    keeps_to_cuda: bool = False  # its tensors have gone there and never to an NPU, whatever it imports
    target: str = ""  # that it is compiled for

    @property
    def is_for_ascend(self) -> bool:
        return self.target.startswith("ascend")

    @property
    def is_950(self) -> bool:
        return self.target == "ascend-950"

    @property
    def chip_name(self) -> str:
        """As the vendor's runtime names a chip with these counts of cores."""
        return "Ascend950PR_9579" if self.is_950 else "Ascend910B1"

    @property
    def cores(self) -> dict[str, int]:
        from bevel.targets.ascend.machine import A2, A950

        chip = A950 if self.is_950 else A2
        return {"num_aicore": chip.cube_cores, "num_vectorcore": chip.vector_cores}


MODE = Mode()
