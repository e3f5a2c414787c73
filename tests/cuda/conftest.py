import pytest

from bevel.targets.gpu.nvidia.sm90 import clusters


@pytest.fixture(autouse=True)
def small_tiles_run_in_pairs(monkeypatch):
    """Tiles for which that pays are slow to emulate."""
    monkeypatch.setattr(clusters, "_LONG_ITERATION", 0)
