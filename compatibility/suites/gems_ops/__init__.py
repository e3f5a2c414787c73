"""Ops of flag-gems, mostly reached as its users reach them: through PyTorch's own calls, under `use_gems`."""

from . import pointwise, reductions, indexing, random_ops, networks  # noqa: F401, I001  (the order of the cases)
