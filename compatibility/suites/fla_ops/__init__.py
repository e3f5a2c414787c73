"""Ops of fla-core, forward and backward, against references written from their equations."""

from . import attention, modules, recurrences

__all__ = ["attention", "modules", "recurrences"]
