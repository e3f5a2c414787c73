"""Keywords and keys. Each is obeyed, is listed here as a hint that cannot change a result, or is refused."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar, cast

from bevel.errors import BevelError
from bevel.frontends.tile.values.tracing import fault

F = TypeVar("F", bound=Callable[..., Any])

# How TileLang should spread, vectorise, cache or schedule a statement. Each target here chooses for itself.
_HINTS = {
    "copy": "coalesced_width disable_tma eviction_policy prefer_instruction loop_layout",
    "im2col c2d_im2col": "eviction_policy",
    "atomic_add": "use_tma",
    "gemm": "k_pack wg_wait",
    "Kernel": "cluster_dims cpu_num_threads",
    "Parallel": "coalesced_width prefer_async",
    "unroll Unroll": "explicit unroll_factor",
    "Tensor Buffer match_buffer": "align offset_factor",
    "ptr handle": "is_size_var",
    "make_tensor_from_addr": "storage_scope",
    "evaluate": "value",
    "use_swizzle": "panel_size order enable",
    "annotate_l2_hit_ratio": "l2_hit_ratio_map",
    "annotate_min_blocks_per_sm": "n",
    "annotate_producer_reg_dealloc annotate_consumer_reg_alloc": "reg_count",
}
HINTS = {name: hints.split() for names, hints in _HINTS.items() for name in names.split()}
# The keys of `annotations={...}` that are hints. One that names a parameter of the function is obeyed.
_ANNOTATIONS = """coalesced_width disable_tma eviction_policy prefer_instruction use_tma batch enable_fadd2
    parallel_loop_layout parallel_prefer_async parallel_async_without_async_commit_wait no_implicit_async_commit_wait
    pragma_unroll_explicit pragma_unroll_factor software_pipeline_order software_pipeline_stage
    software_pipeline_async_producer_groups software_pipeline_async_stages software_pipeline_replayable_scalar_binds
    tl_pipelined_num_stages tl_pipeline_order tl_pipeline_stage tl_pipeline_group tl.ws_op_id multi_buffer_eligible
    enable_offset num_stages l0_pitch l2_cache_ctrl unit_flag_ctrl"""
_USUAL_MISTAKES = {"axis": "dim", "trans_a": "transpose_A", "trans_b": "transpose_B", "sem": "memory_order"}


def nearest(name: str, known: Iterable[str]) -> str:
    """A hint for a name that is not among those known."""
    choices = {choice.lower(): choice for choice in known}
    usual = _USUAL_MISTAKES.get(name.lower(), "").lower()
    close = [usual] if usual in choices else difflib.get_close_matches(name.lower(), choices, 1)
    if close:
        return f"did you mean `{choices[close[0]]}`?"
    return (
        f"it has: {', '.join(choices.values())}" if 0 < len(choices) <= 20 else "docs/language.md lists what there is"
    )


def unknown(what: str, noun: str, name: Any, known: Iterable[str], error: str = "bad-argument") -> BevelError:
    return fault(error, f"{what} has no {noun} `{name}`", nearest(str(name), known))


def check_names(what: str, names: Iterable[Any], known: Collection[str], noun: str = "keyword") -> None:
    for name in names:
        if name not in known:
            raise unknown(what, noun, name, known)


@functools.cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    found = inspect.signature(function).parameters.values()
    return [x.name for x in found if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]


def checked(what: str, hints: Collection[str] = ()) -> Callable[[F], F]:
    """Drops these hints from each call, and refuses any other keyword that the function lacks."""

    def decorate(function: F) -> F:
        @functools.wraps(function, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if not kwargs:
                return function(*args)
            own, annotations = _parameters(function), kwargs.pop("annotations", None) or {}
            if not isinstance(annotations, Mapping):
                raise fault("bad-argument", f"`annotations` of {what} must be a dict")
            check_names(what, annotations, [*own, *_ANNOTATIONS.split()], "annotation")
            kwargs.pop("span", None)  # a place in the source, for TVM's messages
            check_names(what, kwargs, [name for name in (*own, *hints) if name != "self"])
            kwargs |= {
                name: value for name, value in annotations.items() if name in own and name not in _ANNOTATIONS.split()
            }
            return function(*args, **{name: value for name, value in kwargs.items() if name in own})

        return cast(F, call)

    return decorate
