"""What `import pypto_pro.language` gives. See docs/pypto.md."""

from __future__ import annotations

from typing import Any

from bevel.frontends.pypto import copies, cube, kernels, moves, structure, system, tensors, tiles
from bevel.frontends.pypto.calls import in_kernel, refuse_name
from bevel.frontends.pypto.dtypes import DTYPES, DataType
from bevel.frontends.pypto.enums import ENUMS, TensorLayout
from bevel.frontends.pypto.vf import VF
from bevel.frontends.pypto.vf.functions import vector_function
from bevel.frontends.pypto.whole_tiles import elementwise, rearranging, reductions

NAMES: dict[str, Any] = {
    **DTYPES,
    **ENUMS,
    **TensorLayout.__members__,
    **structure.CALLS,
    **system.CALLS,
    **copies.CALLS,
    **moves.CALLS,
    **cube.CALLS,
    **elementwise.CALLS,
    **reductions.CALLS,
    **rearranging.CALLS,
    **in_kernel("pl", tiles.make_tile, tiles.make_tile_group, tiles.set_validshape, tiles.reinterpret, tensors.getval),
    **in_kernel("pl", tensors.make_tensor, tensors.make_ptr, tensors.addptr, tensors.set_stride, tensors.setval),
    "jit": kernels.jit,
    "vector_function": vector_function,
    "inline": kernels.inline,
    **{x.__name__: x for x in (tensors.Tensor, tensors.Ptr, tensors.Scalar, tiles.Tile, DataType)},
    **{word: word for word in ("DYNAMIC", "STATIC", *tensors.DIRECTIONS)},
    "system": system.SYSTEM,
    "mutex": system.MUTEX,
    "Vf": VF,
    "vf": VF,
}
globals().update(NAMES, **reductions.BACK_END)
__path__: list[str] = []  # so that a module under it is refused by name


def __getattr__(name: str) -> Any:
    return refuse_name("pl", name)
