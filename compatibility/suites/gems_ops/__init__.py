"""Ops of flag-gems, mostly reached as its users reach them: through PyTorch's own calls, under `use_gems`."""

import importlib
import os
import tempfile

# The library remembers its best configs on disk, so one run would choose the kernels of the next.
_tunings = tempfile.TemporaryDirectory()
os.environ["FLAGGEMS_DB_URL"] = f"sqlite:///{_tunings.name}/tunings.db"

for _topic in ("pointwise", "reductions", "indexing", "random_ops", "networks"):
    importlib.import_module(f"{__name__}.{_topic}")
