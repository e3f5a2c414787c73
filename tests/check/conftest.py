import pytest

from bevel.tools.check import checker, engines


@pytest.fixture(params=["interpreted", "compiled"])
def engine(request, monkeypatch):
    monkeypatch.setattr(engines, "_COMPILING_AN_OP", 10**9 if request.param == "interpreted" else 0)
    checker._kernels.clear()
