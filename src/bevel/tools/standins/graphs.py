"""`torch.cuda.CUDAGraph`, and the functions around it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from bevel.driver.launch import Launcher
from bevel.frontends.triton import device
from bevel.tools.standins import capture, internals, marks
from bevel.tools.standins.importing import after_import, lacking
from bevel.tools.standins.internals import wrap

_POOLS = itertools.count(1)


def graph_pool_handle() -> tuple[int, int]:
    """Only a name: each graph keeps its own memory."""
    return 0, next(_POOLS)


def _check_optimizer(optimizer: Any, *arguments: object) -> None:
    if not all(group.get("capturable", True) for group in optimizer.param_groups):
        name = type(optimizer).__name__
        raise RuntimeError(f"{name} counts its steps on the host, so a CUDA graph needs it with `capturable=True`")


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._pool, self._capturing = graph_pool_handle(), contextlib.ExitStack()
        self.reset()

    def reset(self) -> None:
        self._steps: list[capture.Step] | None = None

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global", **checks: object) -> None:
        if self._steps is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph: reset it, or make a new one")
        if capture.state.recorder:
            raise RuntimeError("CUDA error: a graph is being captured already")
        self._pool, recorder = pool or self._pool, capture.Recorder()
        # Inductor's code for the CPU would run at once, unseen.
        self._capturing.enter_context(torch.compiler.set_stance("force_eager"))
        # oneDNN's recurrent layers pass on a workspace whose size no meta kernel knows.
        self._capturing.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False
        self._capturing.enter_context(register_optimizer_step_pre_hook(_check_optimizer))
        capture.state.recorder = self._capturing.enter_context(recorder)
        self._recorder = recorder

    def capture_end(self) -> None:
        if (recorder := capture.state.recorder) is None or recorder is not vars(self).pop("_recorder", None):
            raise RuntimeError("Called CUDAGraph::capture_end without a capture of this graph")
        capture.state.recorder = None
        self._capturing.close()
        self._steps = None if recorder.has_failed else recorder.steps

    def replay(self) -> None:
        if self._steps is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if capture.state.recorder:
            raise RuntimeError("Cannot prepare for replay during capturing stage.")
        with torch.inference_mode(), internals.DisableAutocast(), marks.on_device():
            for step in self._steps:
                step()

    def pool(self) -> Any:
        return self._pool

    def instantiate(self) -> None:
        """The steps are ready to run, and they draw from their generators afresh."""

    def register_generator_state(self, generator: object) -> None:
        """See `instantiate`."""

    def __getattr__(self, name: str) -> Any:
        return lacking("torch.cuda.CUDAGraph")(name)


class graph:
    default_capture_stream = None

    def __init__(self, cuda_graph: CUDAGraph, pool: Any = None, stream: Any = None, *args: Any, **options: Any) -> None:
        self.cuda_graph, self.pool, self.capture_stream = cuda_graph, pool, stream or torch.cuda.Stream()

    def __enter__(self) -> None:
        self.cuda_graph.capture_begin(self.pool)
        self.capture_stream.__enter__()

    def __exit__(self, *error: object) -> None:
        self.capture_stream.__exit__(*error)
        self.cuda_graph.capture_end()


def _launch(original: Callable[..., None], launcher: Launcher, x: int, y: int, z: int, args: Any, *stream: Any) -> None:
    if recorder := capture.state.recorder:
        kept = [marks.unwatched(capture.frozen, argument) for argument in args]
        recorder.steps.append(functools.partial(launcher.launch, x, y, z, kept))
    else:
        original(launcher, x, y, z, args, *stream)


def _waits(what: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    capture.refuse(what)
    return original(*args, **kwargs)


def _with_cpu(original: Callable[..., list[str]], /, *args: Any, **kwargs: Any) -> list[str]:
    return [*original(*args, **kwargs), "cpu"]


def install() -> None:
    for module in (torch.cuda, torch.cuda.graphs):
        vars(module).update(CUDAGraph=CUDAGraph, graph=graph, graph_pool_handle=graph_pool_handle)
    wrap(Launcher, "launch", _launch)
    wrap(device, "synchronize", functools.partial(_waits, "timing a kernel"))
    tuner, tunes = "bevel.frontends.triton.autotune", functools.partial(_waits, "autotuning a kernel")
    after_import(tuner, lambda: wrap(sys.modules[tuner], "benchmark", tunes))
    # An optimizer with `capturable=True` is told the truth about its parameters' device.
    own = internals.get_capturable_supported_devices.__name__
    for name, module in [*sys.modules.items()]:
        if name.startswith("torch.optim.") and hasattr(module, own):
            wrap(module, own, _with_cpu)
