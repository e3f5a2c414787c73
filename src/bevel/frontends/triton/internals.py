"""All that Bevel does to Triton, or reads from it, for which Triton has no public way.

tests/triton_kernels/test_internals.py tests what each function relies on. Every `import triton` imports this.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import pathlib
import sys
from collections.abc import Callable, Collection
from typing import Any


def add_backend(name: str, backend: type) -> None:
    """Add to the table that Triton is now filling, which is a local until it is full. A real backend replaces it.

    PyTorch reads the table once, maybe before any driver is made. An entry point could not yield to a real backend.
    """
    with contextlib.suppress(Exception):
        frame: Any = sys._getframe()
        while frame.f_globals.get("__name__") != "triton.backends":
            frame = frame.f_back
        frame.f_locals["backends"].setdefault(name, frame.f_globals["Backend"](backend, backend))


def silence_vendors(driver: type, is_asked_for: Callable[[], bool], takes_the_gpu: Callable[[], bool]) -> None:
    """Triton insists on exactly one active driver, and on one compiler for each target."""
    for vendor, name in (("nvidia", "CudaDriver"), ("amd", "HIPDriver")):
        with contextlib.suppress(Exception):
            cls = getattr(importlib.import_module(f"triton.backends.{vendor}.driver"), name)
            cls.is_active = staticmethod(lambda was=cls.is_active: not is_asked_for() and was())
    with contextlib.suppress(Exception):
        cls = importlib.import_module("triton.backends.nvidia.compiler").CUDABackend
        cls.supports_target = staticmethod(lambda target, was=cls.supports_target: was(target) and not takes_the_gpu())
        # Wherever PyTorch sees a GPU, Inductor activates NVIDIA's driver, unless the active one is of that class.
        importlib.import_module("triton.backends.nvidia.driver").CudaDriver.register(driver)


@functools.cache
def wrap_autotuner(prune: Callable[..., Any], bench: Callable[..., Any]) -> None:
    """Each is called in place of the autotuner's own method, with the autotuner and then that method."""
    from triton.runtime.autotuner import Autotuner

    Autotuner.prune_configs = functools.partialmethod(prune, Autotuner.prune_configs)
    Autotuner._bench = functools.partialmethod(bench, Autotuner._bench)


def wrap_semantic(name: str, around: Callable[..., Any]) -> None:
    """Called in place of a method of the front end's, with its object and then that method."""
    from triton.language.semantic import TritonSemantic

    own = getattr(TritonSemantic, name)
    setattr(TritonSemantic, name, lambda semantic, *args, **kwargs: around(semantic, own, *args, **kwargs))


@functools.cache
def wrap_jit_compile(wrapper: Callable[[Callable[[], Any], bool, Collection[Any]], Any]) -> None:
    """Called when a jit function lacks a kernel: with a call that compiles it, whether no launch follows, and the
    arguments."""
    from triton.runtime.jit import JITFunction

    def compile(*args: Any, own: Callable[..., Any] = JITFunction._do_compile, **kwargs: Any) -> Any:
        arguments = sys._getframe(1).f_locals.get("bound_args", {}).values()  # `preload` has none
        return wrapper(functools.partial(own, *args, **kwargs), kwargs.get("warmup", args[-1]), arguments)

    JITFunction._do_compile = compile


@functools.cache
def remember_cache_keys() -> None:
    """To find a kernel's key, Triton prints its options at every launch."""
    jit: Any = importlib.import_module("triton.runtime.jit")
    own = jit.compute_cache_key

    def key_of(known: dict[object, object], specialisation: list[object], options: dict[str, object]) -> object:
        try:
            if (key := known.get(call := (*specialisation, *options.items()))) is None:
                key = known[call] = own(known, specialisation, options)
        except TypeError:  # an option that has no hash
            return own(known, specialisation, options)
        return key

    jit.compute_cache_key = key_of


@functools.cache
def identify_triton_quickly() -> None:
    """Triton's cache keys hash its library of 400 MB, for half a second in each process. Go by its size and its time of
    change, as Python does for bytecode. Only the front end matters here, and its sources are still hashed."""
    triton, library = (importlib.import_module(name) for name in ("triton", "triton._C.libtriton"))

    @functools.cache
    def key() -> str:
        root, status = pathlib.Path(triton.__path__[0]), pathlib.Path(str(library.__file__)).stat()
        sources = sorted(path for folder in ("compiler", "language") for path in (root / folder).rglob("*.py"))
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
        return f"{triton.__version__}-{status.st_size}-{status.st_mtime_ns}-{digest}"

    for module in ("cache", "autotuner"):
        vars(importlib.import_module(f"triton.runtime.{module}"))["triton_key"] = key


def skip_unread_launch_metadata(kernel: Any) -> None:
    """Triton describes every launch for its hooks, even if there are none."""
    runtime, own = importlib.import_module("triton.knobs").runtime, type(kernel).launch_metadata.__get__(kernel)

    def launch_metadata(*args: Any) -> Any:
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        return own(*args) if getattr(enter, "calls", enter) or getattr(leave, "calls", leave) else None

    kernel.launch_metadata = launch_metadata


def compiles_asynchronously() -> bool:
    return importlib.import_module("triton.runtime._async_compile").active_mode.get() is not None


def read_in_place_of_paths(kind: type) -> None:
    """A compiled kernel reads its stages back from the cache's files. Let objects of this class stand for files."""
    compiler: Any = importlib.import_module("triton.compiler.compiler")
    compiler.Path = lambda path: path if isinstance(path, kind) else pathlib.Path(path)


def compiled_from(src: Any) -> list[Any]:
    """The `CompiledKernel` of this source, if a jit function keeps it. A launcher is never told."""
    caches = getattr(getattr(src, "fn", None), "device_caches", {}).values()
    return [
        kernel
        for kernels, *_ in list(caches)
        for kernel in list(kernels.values())
        if getattr(kernel, "src", None) is src
    ]


def run_front_end(src: Any, backend: Any, options: Any) -> tuple[Any, Any]:
    """Past the cache. Gives the module, and the context that must outlive it."""
    from triton._C.libtriton import ir

    ir.load_dialects(context := ir.context())
    backend.load_dialects(context)
    hooks = backend.get_codegen_implementation(options)
    return src.make_ir(backend.target, options, hooks, backend.get_module_map(), context), context


def fresh_ttir(src: Any, metadata: Any, **options: Any) -> str:
    from triton.compiler import make_backend

    backend = make_backend(metadata.target)
    module, _context = run_front_end(src, backend, backend.parse_options(metadata._asdict() | options))
    return str(module)


def shared_bytes(module: Any, capability: int, options: Any) -> int:
    """What NVIDIA's backend would allocate for this TTGIR. It knows that long before the slow part of its lowering."""
    from triton._C.libtriton import ir, nvidia, passes
    from triton.backends.nvidia.compiler import get_ptx_version_from_options

    manager, version = ir.pass_manager(module.context), get_ptx_version_from_options(options, capability)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
    manager.run(module, "allocate_shared_memory")
    return int(module.get_int_attr("ttg.shared"))


def has_allocator() -> bool:
    """Whether the program has called `triton.set_allocator`."""
    allocation = importlib.import_module("triton.runtime._allocation")
    return not isinstance(allocation._allocator.get(), allocation.NullAllocator)
