import functools
import gc
import os
import re
import tempfile

import pytest
from harness import use_target

from bevel.errors import BevelError
from bevel.runtime.gpu import has_gpu

# Set before Triton is imported. Tests neither read nor fill the user's caches.
_caches = tempfile.TemporaryDirectory(prefix="bevel-tests-")
os.environ["BEVEL_CACHE_DIR"] = os.path.join(_caches.name, "bevel")
os.environ["TRITON_CACHE_DIR"] = os.path.join(_caches.name, "triton")
os.environ["TRITON_DEFAULT_BACKEND"] = "bevel"
for name in (
    "BEVEL_TARGET",
    "BEVEL_DISABLE_PASSES",
    "BEVEL_CPU",
    "BEVEL_GPU",
    "BEVEL_NUM_THREADS",
    "BEVEL_PERFETTO",
    "BEVEL_TRACE",
    "BEVEL_BREAK",
    "BEVEL_BREAK_PROGRAM",
    "BEVEL_SYMBOLS",
    "TRITON_INTERPRET",
):
    os.environ.pop(name, None)

_BEYOND_ASCEND = re.compile(r"an Ascend core has no float64")


def pytest_addoption(parser):
    parser.addoption("--kernels", type=int, default=40, help="how many generated kernels the property tests try")


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        count = metafunc.config.getoption("kernels")
        batches = [range(first, min(first + 20, count)) for first in range(0, count, 20)]
        metafunc.parametrize("seeds", batches, ids=lambda batch: f"from{batch.start}")


def pytest_collection_finish():
    gc.freeze()  # each full collection would scan PyTorch, Triton and all the tests again


def pytest_unconfigure():
    gc.unfreeze()
    _caches.cleanup()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        elif item.get_closest_marker("gpu") and item.get_closest_marker("host_only"):
            item.add_marker(pytest.mark.skip(reason="does not apply to a real GPU"))
        elif (mark := item.get_closest_marker("not_on_ascend")) and "ascend-" in item.name:
            item.add_marker(pytest.mark.skip(reason=mark.args[0]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except BevelError as error:
        if refusal := _BEYOND_ASCEND.search(str(error)):
            pytest.skip(refusal[0])
        raise


@pytest.fixture(
    params=["cpu", "reference", "cuda-sim", "ascend-a2", "ascend-950", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def target(request, monkeypatch):
    return use_target(request.param, monkeypatch)


@pytest.fixture(params=["cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def cuda_target(request, monkeypatch):
    return use_target(request.param, monkeypatch)


@pytest.fixture(params=["ascend-a2", "ascend-950"])
def ascend_target(request, monkeypatch):
    return use_target(request.param, monkeypatch)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """For each Ascend target, the C++ model of its API."""
    from ascend_harness import Model

    return functools.cache(lambda target: Model(tmp_path_factory.mktemp("model"), target))
