"""The names of the dialect that Bevel lacks. Each can be imported, and is refused where it is used."""

from __future__ import annotations

from typing import Any, NoReturn

from bevel.frontends.tile.values.tracing import fault

_HINTS = {
    "vmi": "use `T.simd`, or a `T.Parallel` loop",
    "rng_init rng_rand rng_rand_float": "pass the random numbers in a tensor",
    "ascend_nd2nz_post_copy": "use `T.copy`: each target lays out its own buffers",
    "CubeFrame VectorFrame SimdVFFrame SimtVFFrame": "call the function of that name without `Frame`",
}


class Refused:
    def __init__(self, name: str, hint: str, owner: str = "Bevel's Ascend dialect") -> None:
        self._name, self._hint, self._owner = name, hint, owner

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise fault("unsupported-op", f"{self._owner} has no `{self._name}`", self._hint)

    def __getattr__(self, member: str) -> Refused:
        if member.startswith("_"):
            raise AttributeError(member)
        return Refused(f"{self._name}.{member}", self._hint, self._owner)


REFUSED = {name: Refused(f"T.{name}", hint) for names, hint in _HINTS.items() for name in names.split()}
