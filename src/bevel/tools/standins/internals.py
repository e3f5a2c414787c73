"""Every private part of PyTorch that the stand-ins use, and the means to replace a library's functions.

Each name in `PRIVATE` is an attribute of this module, without its leading underscore. It is looked up at its first use,
since some of its owners are slow to import.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from bevel.errors import internal_error

PRIVATE = {
    "torch._C": """DisableTorchFunction _DisableAutocast _AutoDispatchBelowADInplaceOrView _ExcludeDispatchKeyGuard
        _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key _dispatch_keyset_full_after
        _dispatch_tls_set_dispatch_key_included""",
    "torch._C:_nn": "_parse_to",
    "torch": "_pack_padded_sequence _pad_packed_sequence",
    "torch.autograd": "_engine_run_backward",
    "torch.cpu": "_is_avx512_bf16_supported",
    "torch.optim.optimizer": "_get_capturable_supported_devices",
    "torch.utils._python_dispatch": "TorchDispatchMode",
    "torch.utils._device": "DeviceContext _device_constructors",
    "torch.utils.checkpoint": "_get_device_module _infer_device_type",
    "torch._guards": "TracingContext",
    "torch._dynamo.guards": "GuardBuilder install_guard",
    "torch._dynamo.output_graph:OutputGraph": "call_user_compiler",
    "torch._dynamo.source": "AttrSource",
    "torch._dynamo.symbolic_convert": "tls",
    "torch._dynamo.variables": "ConstantVariable TensorVariable",
}
_HOMES = {name.lstrip("_"): (owner, name) for owner, names in PRIVATE.items() for name in names.split()}
schema_of, keyed_call_of = attrgetter("_schema"), attrgetter("_op_dk")  # an operator
address_of = attrgetter("_cdata")  # a generator or a storage
raw_impl_of = attrgetter("m.impl")  # a library, whose public `impl` would keep a script from registering its own kernel
# Parts of PyTorch that only keep the device's state, and would get it wrong if told that there is no device.
_TREATED_AS_SCRIPTS = (
    "torch.amp.autocast_mode",
    "torch.cuda.graphs",
    "torch.cuda.amp.common",
    "torch.random",
    "torch._library.custom_ops",
)
_OWN = ("bevel.tools.standins", "bevel.tools.check.pytorch")
# These pass a script's call on.
_GO_BETWEENS = (
    "bevel.tools.",
    "torch.overrides",
    "torch._tensor",
    "torch.functional",
    "torch.utils._device",
    "torch.nn.functional",
    "torch.nn.modules.",
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    owner, member = _HOMES[name]
    try:
        return globals().setdefault(name, getattr(pkgutil.resolve_name(owner), member))
    except (ImportError, AttributeError) as error:
        raise internal_error(f"the stand-ins need `{member}` of `{owner}`, which this PyTorch lacks") from error


def wrap_private(name: str, around: Callable[..., Any]) -> None:
    __getattr__(name)
    wrap(pkgutil.resolve_name(_HOMES[name][0]), _HOMES[name][1], around)


def add_private(name: str, function: Callable[..., Any]) -> None:
    """One of the functions that only PyTorch's builds for CUDA have."""
    setattr(sys.modules["torch._C"], name, function)


def wrap_class(owner: Any, name: str, around: Callable[..., Any], *kin: type) -> None:
    """Like `wrap`, for a class written in C. What takes its place serves as a base, and as the type of `kin` too."""
    real = getattr(owner, name)

    class Facade(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, (real, *kin)) if cls is facade else bool(super().__instancecheck__(instance))

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, real) if cls is facade else bool(super().__subclasscheck__(other))

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return around(real, *args, **kwargs) if cls is facade else super().__call__(*args, **kwargs)

    setattr(owner, name, facade := Facade(name, (real,), {"__module__": owner.__name__}))


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the original, then the arguments. Each wrapper is a new function, as `torch.compile` requires."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def asked_by_torch() -> bool:
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_code.co_name == "__torch_function__" or str(frame.f_globals.get("__name__")).startswith(_OWN)
    ):
        frame = frame.f_back
    return is_part_of_torch(frame.f_globals)


def called_by_script() -> bool:
    """Whether the program or one of its libraries chose this call's arguments, and neither PyTorch nor Bevel."""
    frame = sys._getframe()
    while (module := str(frame.f_globals.get("__name__"))).startswith(_GO_BETWEENS) and frame.f_back:
        frame = frame.f_back
    return module.partition(".")[0] not in ("torch", "bevel", "None")


def is_part_of_torch(module_globals: dict[str, Any]) -> bool:
    module = str(module_globals.get("__name__"))
    return module.partition(".")[0] == "torch" and module not in _TREATED_AS_SCRIPTS
