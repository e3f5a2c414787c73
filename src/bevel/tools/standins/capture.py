"""Records the device's work for a CUDA graph, and does none of it.

An operator's results get their memory at once, in the shapes that its meta kernel gives. Each replay fills them.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from bevel.tools.standins import dispatcher, internals, marks
from bevel.tools.standins.dispatcher import Key, mapped
from bevel.tools.standins.marks import is_marked, is_surely_on_host, tensors_in

Step = Callable[[], object]
_Tensor, _aten = torch.Tensor, torch.ops.aten
# These touch no elements, though their schemas do not say so.
_WITHOUT_WORK = frozenset(
    dispatcher.overloads("""empty empty_like empty_strided empty_permuted new_empty new_empty_strided _unsafe_view
    unsafe_split unsafe_split_with_sizes resize_ set_ is_same_size is_pinned record_stream""")
)
DONE_AT_ONCE = (_Tensor.data_ptr, torch.empty, torch.empty_like, torch.empty_strided, _Tensor.new_empty)
_READERS = (_Tensor.tolist, _Tensor.numpy, _Tensor.__array__, _Tensor.__repr__, _Tensor.__format__)
_MOVES = (_Tensor.to, _Tensor.cuda, _Tensor.cpu, _Tensor.type_as, torch.tensor, torch.as_tensor, torch.asarray)
_TO_ITS_KERNEL = torch.DispatchKeySet(Key.BackendSelect).add(Key.CPU)
# The names of the operators with a kernel in Python. That runs once, during capture, and what it launches is recorded.
python_operators: set[str] = set()


class _State(threading.local):
    recorder: Recorder | None = None


state = _State()


def refuse(what: str) -> None:
    """For something that waits for the device."""
    if recorder := state.recorder:
        recorder.has_failed = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what} waits for the GPU)")


def frozen(value: Any) -> Any:
    """A graph keeps addresses and shapes, whatever becomes of the tensors that had them."""
    if type(value) not in (_Tensor, torch.nn.Parameter):
        return value
    alias = value.data
    vars(alias).update(vars(value))
    return alias


def _is_on_host(tensor: Any) -> bool:
    return is_surely_on_host(tensor) or marks.is_pinned(tensor)


def _alike(tensor: Any, device: str) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _on_meta(value: Any) -> Any:
    if isinstance(value, _Tensor):
        return _alike(value, "meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _storage(tensor: Any) -> int | None:
    return internals.address_of(tensor.untyped_storage()) if tensor.layout is torch.strided else None


def _geometry(tensor: Any) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


@functools.cache
def _is_composite(operator: Any) -> bool:
    is_known = internals.dispatch_has_kernel(operator.name())
    return bool(is_known and dispatcher.key_of_kernel(operator, Key.CPU) == Key.CompositeImplicitAutograd)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, _Tensor) else value


def _replay(operator: Any, args: Any, kwargs: dict[str, Any], buffers: list[Any]) -> None:
    results = operator(*args, **kwargs)
    for buffer, result in zip(buffers, _leaves(results)):
        if buffer is not None and result is not None:
            # Meta kernels give a GPU's shapes. What an operator saves for its backward may have another on the CPU.
            (buffer if buffer.shape == result.shape else buffer.resize_(result.shape)).copy_(result)


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list | tuple) else [value]


class Recorder(internals.TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.has_failed = False
        self.pending: dict[int | None, Any] = {}  # by their storages, the results. Marks reach them too late.

    def call(self, dispatch: Callable[..., Any], func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One of PyTorch's functions. On the CPU, its operators would not show that it waits for a GPU."""
        if func in _READERS and is_marked(args[0]):
            refuse(f"`{func.__name__}`")
        if func is torch.nn.functional.one_hot and (classes := kwargs.get("num_classes", (*args, -1)[1])) >= 0:
            with marks.on_device():  # only the CPU's kernel reads the indices, to check them
                return marks.inherit((args[0][..., None] == torch.arange(classes)).long(), [args[0]])
        result = dispatch(func, args, kwargs)
        if func is _Tensor.copy_ and len(args) > 1:
            self._check_copy(args[1], result, kwargs.get("non_blocking") or True in args[2:])
        elif func in _MOVES and args and internals.called_by_script():
            self._check_copy(args[0], result, kwargs.get("non_blocking") or any(x is True for x in args[1:]))
        return result

    def _check_copy(self, source: Any, result: Any, is_asynchronous: bool) -> None:
        if not isinstance(source, _Tensor):
            if is_marked(result):
                refuse("making a tensor from the host's data")
        elif marks.any_on_gpu([source, result]) and any(map(_is_on_host, (source, result))) and not is_asynchronous:
            refuse("a copy to or from the host without `non_blocking=True`")

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return marks.unwatched(self._dispatch, operator, args, kwargs or {})

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in(*args, *kwargs.values())
        if internals.schema_of(operator).name in python_operators:
            with self:
                return operator.redispatch(_TO_ITS_KERNEL, *args, **kwargs)
        if _is_composite(operator):  # in inference mode, it arrives whole. It may be a view, or may copy.
            with self:
                return internals.keyed_call_of(operator)(Key.CompositeImplicitAutograd, *args, **kwargs)
        if operator.is_view or torch.Tag.inplace_view in operator.tags or operator in _WITHOUT_WORK:
            return operator(*args, **kwargs)
        on_gpu = any(is_marked(x) or _storage(x) in self.pending for x in tensors)
        if torch.Tag.data_dependent_output in operator.tags:
            if on_gpu:
                refuse("reading a tensor's value")
        elif on_gpu or marks.state.in_gpu_call or (marks.state.in_gpu_backward and not tensors):
            return self._record(operator, args, kwargs)
        return operator(*args, **kwargs)

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, _Tensor):
            return value
        if (buffer := self.pending.get(_storage(value))) is not None and _geometry(buffer) == _geometry(value):
            return buffer  # itself, since a replay may resize it
        is_number = not value.dim() and is_surely_on_host(value)  # which becomes an argument of the operator's kernel
        return value.clone() if is_number else frozen(value)

    def _record(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        originals, results = self._rehearse(operator, args, kwargs)
        if not tensors_in(results) and not internals.schema_of(operator).is_mutable:
            return operator(*args, **kwargs)  # such as a profiler's
        buffers: list[Any] = []

        def placed(result: Any) -> Any:
            buffers.append(None)
            if not isinstance(result, _Tensor):
                return result
            if (original := originals.get(id(result))) is not None:
                return original if original.shape == result.shape else original.resize_(result.shape)
            buffer = _alike(result, "cpu").zero_()
            buffers[-1] = self.pending[_storage(buffer)] = frozen(buffer)
            return buffer

        results = mapped(placed, results)
        args, kwargs = mapped(self._operand, (args, kwargs))
        self.steps.append(functools.partial(_replay, operator, args, kwargs, buffers))
        return results

    @staticmethod
    def _rehearse(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[dict[int, Any], Any]:
        """Call it on substitutes. Gives the tensor that each stands for, by its id, and the results."""

        def attempt(substitute: Callable[[Any], Any]) -> tuple[dict[int, Any], Any]:
            new_args, new_kwargs = mapped(substitute, (args, kwargs))
            pairs = zip(tensors_in(*new_args, *new_kwargs.values()), tensors_in(*args, *kwargs.values()))
            substitutes.append((new_args, new_kwargs))  # so that their ids stay theirs
            return {id(new): old for new, old in pairs}, operator(*new_args, **new_kwargs)

        substitutes: list[object] = []
        try:
            return attempt(_on_meta)
        except RuntimeError:
            has_mask = any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(*args[1:]))
            if torch.Tag.dynamic_output_shape in operator.tags and (operator is not _aten.index.Tensor or has_mask):
                refuse(f"`{operator.name()}`, whose shape depends on the data,")
        return attempt(_copied)  # it has no meta kernel, or the CPU's will say what is wrong
