"""Where Triton-Ascend's types and functions differ from Triton's. What only Triton accepts is still accepted."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton._C.libtriton import ir
from triton.language import core, standard
from triton.language.semantic import TritonSemantic

from bevel.frontends.triton.ascend import libdevice, tiles, windows
from bevel.frontends.triton.ascend.calls import builtin, expect, plain, tile_type
from bevel.frontends.triton.ascend_mode import MODE


class _LoadedBool(tl.dtype):  # type: ignore[misc]
    """Triton-Ascend loads a bool as an int8. This is a bool that becomes one in arithmetic, so it is still a mask."""

    def mangle(self) -> str:
        return "loaded_bool"


_LOADED_BOOL = _LoadedBool("int1")


def _on_bytes(name: str) -> Callable[..., Any]:
    """A script for a GPU differs from Triton only in True + True. So does a number that no int8 holds."""

    def call(semantic: Any, x: Any, y: Any, *args: Any, **options: Any) -> Any:
        if MODE.uses_npu:
            widens = all(-128 <= z < 128 for z in map(plain, (x, y)) if type(z) is int)
        else:
            widens = name == "add" and all(isinstance(z, tl.tensor) and z.dtype.is_bool() for z in (x, y))
        x, y = (semantic.cast(z, tl.int8) if widens and getattr(z, "dtype", 0) is _LOADED_BOOL else z for z in (x, y))
        return getattr(TritonSemantic, name)(semantic, x, y, *args, **options)

    return call


class Semantic(TritonSemantic):  # type: ignore[misc]
    add, sub, mul, floordiv, mod, shl = map(_on_bytes, ("add", "sub", "mul", "floordiv", "mod", "shl"))

    def binary_op_sanitize_overflow_impl(self, *args: Any) -> None:
        if getattr(self.builder.options, "sanitize_overflow", False):
            super().binary_op_sanitize_overflow_impl(*args)

    def arange(self, start: int, end: int, *, ret_ty: Any = None) -> Any:
        if not (type(start) is type(end) is int and 0 <= start < end < 2**31):
            return super().arange(start, end, ret_ty=ret_ty)
        kind = ret_ty or tl.block_type(tl.int32, [end - start])
        return tl.tensor(self.builder.create_make_range(kind.to_ir(self.builder), start, end), kind)

    def truth(self, x: Any) -> Any:
        return x if x is None or x.dtype.is_bool() else self.not_equal(x, 0)

    def logical_and(self, x: Any, y: Any) -> Any:
        return self.and_(self.truth(x), self.truth(y))

    def logical_or(self, x: Any, y: Any) -> Any:
        return self.or_(self.truth(x), self.truth(y))

    def not_(self, x: Any) -> Any:
        """Triton-Ascend inverts an integer's bits, which is no `not` that a script for a GPU could mean."""
        return self.invert(x) if MODE.uses_npu else super().not_(x)

    def atom_red_typechecking_impl(self, ptr: Any, val: Any, mask: Any, op: str) -> Any:
        """Every type has every update."""
        element = ptr.dtype.element_ty if ptr.dtype.is_ptr() else None
        if element is None or element.primitive_bitwidth >= 32:
            return super().atom_red_typechecking_impl(ptr, val, self.truth(mask), op)
        expect(not (ptr.type.is_const() or element.is_bool()), f"`atomic_{op}` cannot update {ptr.dtype}")
        val, mask = self.cast(val, element), self.to_tensor(True) if mask is None else self.truth(mask)
        return ptr, *(
            self.broadcast_impl_shape(x, list(plain(ptr.shape))) if ptr.type.is_block() else x for x in (val, mask)
        )

    def _narrow_extreme(self, name: str, ptr: Any, val: Any, mask: Any, sem: str, scope: str) -> Any:
        element = ptr.dtype.element_ty if ptr.dtype.is_ptr() else ptr.dtype
        if not (element.is_floating() and element.primitive_bitwidth < 32):
            return getattr(super(), f"atomic_{name}")(ptr, val, mask, sem, scope)
        ptr, val, mask = self.atom_red_typechecking_impl(ptr, val, mask, name)
        handles, order = (x.handle for x in (ptr, val, mask)), (self._str_to_sem(sem), self._str_to_scope(scope))
        return tl.tensor(
            self.builder.create_atomic_rmw(getattr(ir.ATOMIC_OP, name.upper()), *handles, *order), val.type
        )

    atomic_max, atomic_min = (
        functools.partialmethod(_narrow_extreme, "max"),
        functools.partialmethod(_narrow_extreme, "min"),
    )

    def atomic_cas(self, ptr: Any, cmp: Any, val: Any, sem: str, scope: str) -> Any:
        handles, order = (x.handle for x in (ptr, cmp, val)), (self._str_to_sem(sem), self._str_to_scope(scope))
        return tl.tensor(self.builder.create_atomic_cas(*handles, *order), val.type)


def _without_defaults(**options: Any) -> dict[str, Any]:
    """Each release of Triton takes some of these."""
    return {name: value for name, value in options.items() if plain(value)}


@builtin
def _load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: Any = "",
    cache_modifier: Any = "",
    eviction_policy: Any = "",
    volatile: Any = False,
    care_padding: Any = True,
    _semantic: Any = None,
) -> Any:
    window = _without_defaults(boundary_check=boundary_check, padding_option=padding_option)
    if isinstance(pointer, windows.BlockPointer):
        expect(plain(mask) is None and plain(other) is None and not plain(volatile), "a block pointer takes no mask")
        return pointer.load(**window, _semantic=_semantic)
    if plain(mask) is not None:
        mask = _semantic.truth(_semantic.to_tensor(mask))
        if plain(other) is None and plain(care_padding) and MODE.uses_npu and pointer.dtype.is_ptr():
            other = 0.0 if pointer.dtype.element_ty.is_floating() else 0
    hints = _without_defaults(cache_modifier=cache_modifier, eviction_policy=eviction_policy, volatile=volatile)
    tile = core.load(pointer, mask, other, **window, **hints, _semantic=_semantic)
    return tl.tensor(tile.handle, tile_type(_LOADED_BOOL, plain(tile.shape))) if tile.dtype.is_bool() else tile


@builtin
def _store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: Any = "",
    eviction_policy: Any = "",
    _semantic: Any = None,
) -> Any:
    window = _without_defaults(boundary_check=boundary_check)
    if isinstance(pointer, windows.BlockPointer):
        expect(plain(mask) is None, "a block pointer takes no mask")
        return pointer.store(value, **window, _semantic=_semantic)
    mask = None if plain(mask) is None else _semantic.truth(_semantic.to_tensor(mask))
    hints = _without_defaults(cache_modifier=cache_modifier, eviction_policy=eviction_policy)
    return core.store(pointer, value, mask, **window, **hints, _semantic=_semantic)


@builtin
def _dot(
    input: Any, other: Any, acc: Any = None, input_precision: Any = None, *args: Any, _semantic: Any = None, **more: Any
) -> Any:
    """HF32 keeps at least the bits that TF32 does."""
    precision = "tf32" if plain(input_precision) == "hf32" else input_precision
    return core.dot(input, other, acc, precision, *args, **more, _semantic=_semantic)


@builtin
def _dot_scaled(
    lhs: Any,
    lhs_scale: Any,
    lhs_format: Any,
    rhs: Any,
    rhs_scale: Any,
    rhs_format: Any,
    acc: Any = None,
    *more: Any,
    _semantic: Any = None,
    **options: Any,
) -> Any:
    """On 16-bit floats. A scale is a power of two for a run of the depth: an int8 has no bias, and a uint8 has 127."""
    s, formats = _semantic, {plain(lhs_format), plain(rhs_format)}
    options |= zip(("fast_math", "lhs_k_pack", "rhs_k_pack", "out_dtype"), more)
    if not (MODE.uses_npu and formats <= {"fp16", "bf16"} and len(lhs.shape) == 2):
        return core.dot_scaled(lhs, lhs_scale, lhs_format, rhs, rhs_scale, rhs_format, acc, **options, _semantic=s)

    def scaled(x: Any, scale: Any) -> Any:
        if plain(scale) is None:
            return x
        (rows, depth), runs = plain(x.shape), plain(scale.shape)[-1]
        exponent = s.add(s.cast(scale, tl.float32), -127.0 * scale.dtype.is_int_unsigned(), False)
        factor = s.reshape(libdevice.exp2(exponent, _semantic=s), [rows, runs, 1], False)
        return s.reshape(
            s.cast(s.mul(s.reshape(x, [rows, runs, depth // runs], False), factor, False), x.dtype),
            [rows, depth],
            False,
        )

    expect(all(plain(options.get(f"{side}_k_pack", True)) for side in ("lhs", "rhs")), "only 4-bit floats are packed")
    return core.dot(
        scaled(lhs, lhs_scale), s.permute(scaled(s.permute(rhs, (1, 0)), rhs_scale), (1, 0)), acc, _semantic=s
    )


@builtin
def _cdiv(x: Any, div: Any, _semantic: Any = None, _generator: Any = None) -> Any:
    if MODE.uses_npu and not any(isinstance(plain(y), tl.tensor) for y in (x, div)):
        return tl.constexpr(int(-(-plain(x) // plain(div))))
    first, second = (_semantic.to_tensor(y) for y in (x, div))
    if (first.dtype.is_int() and second.dtype.is_int()) or not MODE.uses_npu:
        return _generator.call_JitFunction(standard.cdiv, [x, div], {})
    return _semantic.cast(libdevice.ceil(_semantic.truediv(first, second), _semantic=_semantic), first.dtype)


@builtin
def _ceil(x: Any, _semantic: Any = None) -> Any:
    x = _semantic.to_tensor(x)
    return x if x.dtype.is_int() and not x.dtype.is_bool() else libdevice.ceil(x, _semantic=_semantic)


@builtin
def _sort(x: Any, dim: Any = None, descending: Any = False, _semantic: Any = None) -> Any:
    return tiles.sort(x, dim, descending, _semantic=_semantic)


@builtin
def _flip(x: Any, dim: Any = None, _semantic: Any = None) -> Any:
    return tiles.flip(x, dim, _semantic=_semantic)


def _reduction(function: Any) -> Callable[..., Any]:
    """Triton widens narrow integers. To follow Triton-Ascend would wrap the sums of a script written for a GPU."""

    def call(
        *args: Any, propagate_nan: Any = False, _semantic: Any = None, _generator: Any = None, **kwargs: Any
    ) -> Any:
        if function is standard.max and len(args) > len(function.arg_names):
            args, propagate_nan = args[:-1], args[-1]
        given = dict(zip(function.arg_names, args)) | kwargs
        result, x = _generator.call_JitFunction(function, list(args), kwargs), given["input"]
        if plain(given.get("return_indices")) or plain(given.get("dtype")):
            return result
        if plain(propagate_nan) and x.dtype.is_floating():
            where = {name: given[name] for name in ("axis", "keep_dims") if name in given}
            has_nan = _generator.call_JitFunction(standard.max, [_semantic.not_equal(x, x)], where)
            return _semantic.where(_semantic.truth(has_nan), _semantic.full([], float("nan"), result.dtype), result)
        stays_narrow = MODE.uses_npu and x.dtype.is_int() and not x.dtype.is_bool()
        return _semantic.cast(result, x.dtype) if stays_narrow else result

    return builtin(call)


_NARROW_MATH = "exp exp2 log log2 cos sin sqrt sqrt_rn rsqrt div_rn erf floor"
_BY_NAME: dict[str, Callable[..., Any]] = {
    **{name: getattr(libdevice, name) for name in _NARROW_MATH.split()},
    **{name: _reduction(getattr(standard, name)) for name in ("sum", "max", "min")},
    "load": _load,
    "store": _store,
    "dot": _dot,
    "dot_scaled": _dot_scaled,
    "cast": tiles.cast,
    "to": tiles.cast,
    "cdiv": _cdiv,
    "ceil": _ceil,
    "sort": _sort,
    "flip": _flip,
}
# For a function of Triton's, or a method of its tensors, what is called in its place. A jit function hashes its source.
REPLACED = {
    id(vars(owner)[name]): function
    for name, function in _BY_NAME.items()
    for owner in (tl, tl.tensor)
    if name in vars(owner)
}
