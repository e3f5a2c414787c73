"""Every Triton op of liger-kernel, forward and backward."""

from . import activations, attention, losses, matmuls, norms, policy_losses, rotations, streams

__all__ = ["activations", "attention", "losses", "matmuls", "norms", "policy_losses", "rotations", "streams"]
