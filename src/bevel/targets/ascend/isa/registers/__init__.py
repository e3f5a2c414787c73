"""The 950's register machine. Its instructions join the table as `Reg::NAME`, and run inside a vector function."""

from bevel.targets.ascend.isa.registers import casts, compute, explicit, explicit_memory, masks, memory

__all__ = ["casts", "compute", "explicit", "explicit_memory", "masks", "memory"]
