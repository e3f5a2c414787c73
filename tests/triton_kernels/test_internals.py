"""What frontends/triton/internals.py relies on. A failure here means that Triton has moved something private."""

import inspect
import pathlib

import torch
import triton
import triton.language as tl
from triton import knobs
from triton.backends import backends
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import FileCacheManager, get_dump_manager

from bevel.frontends.triton import internals
from bevel.frontends.triton.plugin.driver import BevelDriver


def store_one(x):
    tl.store(x, 1)


def launched():
    return triton.jit(store_one)[(1,)](torch.zeros(1))


def test_discovery_fills_a_local_table_called_backends():
    assert issubclass(backends["cpu"].driver, BevelDriver), "see `add_backend`"


def test_the_vendors_classes_are_where_they_were():
    for method in (backends["nvidia"].driver.is_active, backends["amd"].driver.is_active):
        assert method.__module__ == internals.__name__, "see `silence_vendors`"
    assert backends["nvidia"].compiler.supports_target.__module__ == internals.__name__, "see `silence_vendors`"
    assert issubclass(BevelDriver, backends["nvidia"].driver), "see `silence_vendors`"


def test_the_autotuner_prunes_and_times_through_the_wrapped_methods():
    source = inspect.getsource(Autotuner.run)
    assert "self.prune_configs(kwargs)" in source, "see `wrap_autotuner`"
    assert "self._bench(*args, config=config" in source, "see `wrap_autotuner`"


def test_a_launch_compiles_and_finds_its_key_through_the_wrapped_functions():
    source = inspect.getsource(triton.JITFunction.run)
    assert "bound_args, specialization, options = binder(" in source, "see `wrap_jit_compile`"
    assert "self._do_compile(key, signature, device, constexprs, options, attrs, warmup)" in source
    assert " compute_cache_key(kernel_key_cache, specialization, options)" in source, "see `remember_cache_keys`"
    assert not internals.compiles_asynchronously()


def test_cache_keys_identify_triton_through_the_replaced_function():
    launched()
    for user in (triton.runtime.cache.get_cache_key, Autotuner.check_disk_cache):
        assert "triton_key()" in inspect.getsource(user), "see `identify_triton_quickly`"
        assert user.__globals__["triton_key"].__module__ == internals.__name__


def test_a_compiled_kernel_reads_its_files_through_path(monkeypatch):
    opened = []
    monkeypatch.setattr(triton.compiler.compiler, "Path", lambda path: opened.append(path) or pathlib.Path(path))
    assert set(launched().metadata_group.values()) == set(opened), "see `read_in_place_of_paths`"


def test_a_jit_function_keeps_its_kernels_and_its_front_end_runs_alone():
    kernel = launched()
    assert internals.compiled_from(kernel.src) == [kernel], "see `compiled_from`"
    assert "tt.store" in internals.fresh_ttir(kernel.src, kernel.metadata), "see `fresh_ttir`"


def test_a_users_cache_manager_is_kept_and_guarded(tmp_path, monkeypatch):
    written = []

    class Own(FileCacheManager):
        def put(self, data, filename, binary=True):
            written.append(filename)
            return super().put(data, filename, binary)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DUMP_DIR", str(tmp_path))
    with knobs.cache.scope():
        knobs.cache.manager_class = Own
        launched()
        assert {"store_one.ttir", "store_one.json.digest"} <= set(written)
        assert type(get_dump_manager("00")) is Own
