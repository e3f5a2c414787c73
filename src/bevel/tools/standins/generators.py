"""The device's random numbers. As on a GPU, a generator's state is a seed and an offset, apart from the host's."""

from __future__ import annotations

import functools
import hashlib
import secrets
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from bevel.tools.standins import dispatcher, internals, marks
from bevel.tools.standins.dispatcher import Key
from bevel.tools.standins.internals import wrap
from bevel.tools.standins.marks import GPU, names_gpu

_Real: Any = torch.Generator
# Every other random operator calls one of these.
_DRAWING = """_sample_dirichlet _standard_gamma bernoulli bernoulli_ binomial cauchy_ exponential_ geometric_
    log_normal_ multinomial normal normal_ poisson random_ randperm rrelu_with_noise rrelu_with_noise_ uniform_"""
# The dispatcher hands a kernel a new Python object for the same generator.
_BY_ADDRESS: weakref.WeakValueDictionary[int, GpuGenerator] = weakref.WeakValueDictionary()
_STEP = 4  # a Philox offset is always a multiple of this


class GpuGenerator(_Real):  # type: ignore[misc]
    """Kernel libraries read and advance its state, to run Philox themselves."""

    device = GPU

    def __init__(self) -> None:
        self._offset, _BY_ADDRESS[internals.address_of(self)] = 0, self

    def next_stream(self) -> Any:
        """A CPU generator for one operator. It keeps 32 bits of its seed, which differ for each offset."""
        start = int.from_bytes(hashlib.blake2b(self.initial_seed().to_bytes(8), digest_size=4).digest())
        offset, self._offset = self._offset, self._offset + _STEP
        return _Real().manual_seed((start + offset // _STEP) % 2**32)

    def manual_seed(self, seed: int) -> Any:
        _Real.manual_seed(self, seed)
        return self.set_offset(0)

    def seed(self) -> int:
        return int(self.manual_seed(secrets.randbits(53)).initial_seed())

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Any:
        if offset % _STEP:
            raise RuntimeError(f"offset must be a multiple of {_STEP}")
        self._offset = offset
        return self

    def get_state(self) -> Any:
        return torch.tensor([self.initial_seed(), self._offset], dtype=torch.uint64, device="cpu").view(torch.uint8)

    def set_state(self, state: Any) -> Any:
        if state.dtype != torch.uint8 or state.numel() not in (8, 16):
            raise RuntimeError("RNG state is wrong size, or is not a tensor of bytes")
        seed, *offset = state.clone().view(torch.uint64).tolist()  # an old state has only the seed
        return self.manual_seed(seed).set_offset(sum(offset))

    def clone_state(self) -> Any:
        return GpuGenerator().set_state(self.get_state())

    def __reduce__(self) -> Any:
        return GpuGenerator, (), self.get_state()

    __setstate__ = set_state


DEFAULT = GpuGenerator()


def _draw(operator: Any, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    arguments = dispatcher.by_name(operator, args, kwargs)
    if (given := arguments.get("generator")) is not None:
        generator = _BY_ADDRESS.get(internals.address_of(given))
    else:
        generator = DEFAULT if marks.runs_on_gpu(marks.tensors_in(*arguments.values())) else None
    if generator is None:
        return kernel(*args, **kwargs)
    by_position = args[: [*arguments, "generator"].index("generator")]
    return kernel(*by_position, **kwargs | {"generator": generator.next_stream()})


def _seed_default(seed: int | None = None) -> None:
    DEFAULT.manual_seed(secrets.randbits(53) if seed is None else int(seed))


def _set_state(new_state: Any, device: object = None) -> None:
    DEFAULT.set_state(new_state)


# PyTorch's own code gets these too: `torch.manual_seed` and `fork_rng` cover the device by calling them.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("manual_seed", "manual_seed_all", "seed", "seed_all"), _seed_default),
    "initial_seed": DEFAULT.initial_seed,
    "get_rng_state": lambda device=None: DEFAULT.get_state(),
    "get_rng_state_all": lambda: [DEFAULT.get_state()],
    "set_rng_state": _set_state,
    "set_rng_state_all": lambda new_states: _set_state(*new_states),
}


class _InitializedCuda:
    _initialized = True

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)


def install() -> None:
    DEFAULT.seed()
    internals.wrap_class(
        torch, "Generator", lambda real, device="cpu": GpuGenerator() if names_gpu(device) else real(device)
    )
    torch.cuda.default_generators = (DEFAULT,)
    for name, stand_in in _FUNCTIONS.items():
        wrap(torch.cuda.random, name, lambda real, *args, stand_in=stand_in, **kwargs: stand_in(*args, **kwargs))
        setattr(torch.cuda, name, getattr(torch.cuda.random, name))
    for operator in dispatcher.overloads(_DRAWING):
        if dispatcher.has_kernel(operator, Key.CPU):
            dispatcher.before_cpu_kernel(operator, functools.partial(_draw, operator))


def replay_in_checkpoints() -> None:
    """A checkpoint repeats the device's dropout and autocast only if it finds a device, and that initialized."""

    def device_module(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return _InitializedCuda() if (found := original(*args, **kwargs)) is torch.cuda else found

    def device_type(original: Callable[..., str], *args: Any) -> str:
        return "cuda" if (found := original(*args)) == "cpu" else found

    internals.wrap_private("get_device_module", device_module)
    internals.wrap_private("infer_device_type", device_type)
    checkpoint = sys.modules["torch.utils.checkpoint"]
    wrap(checkpoint, "get_device_states", lambda original, *args: ([GPU.index], [DEFAULT.get_state()]))
