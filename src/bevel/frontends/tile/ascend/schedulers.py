"""The tile schedulers: each core takes every `num_cores`th tile of a matmul, in an order that suits the L2 cache.

Their state is in variables, so a kernel can hold one across a `while` loop.
"""

from __future__ import annotations

from typing import Any

from bevel.frontends.tile.operations.arithmetic import if_then_else, minimum
from bevel.frontends.tile.operations.declarations import alloc_var
from bevel.frontends.tile.operations.loops import repeat_while
from bevel.frontends.tile.values.buffers import Variable
from bevel.frontends.tile.values.scalars import Scalar, ceildiv, condition, scalar
from bevel.frontends.tile.values.tracing import device, fault

_PANEL = 32  # tiles
_K_PER_SCALE_PAIR = 64


class AscendBaseTileScheduler:
    """`sched.init(core)`, then `while sched.valid():` use `sched.tile()` and call `sched.next_block()`."""

    def __init__(
        self,
        *,
        block_m: Any,
        block_n: Any,
        num_cores: Any,
        shape_m: Any,
        shape_n: Any,
        group_m: int = 4,
        xor_n: bool = True,
        snake: bool = True,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        if group_m not in (4, 8):
            raise fault("bad-argument", f"`group_m` of a tile scheduler is 4 or 8, not {group_m!r}")
        self.block_m, self.block_n, self.shape_m, self.shape_n = block_m, block_n, shape_m, shape_n
        self.num_cores, self.group_m, self.xor_n, self.snake = num_cores, group_m, xor_n, snake
        self.rows, self.columns = ceildiv(shape_m, block_m), ceildiv(shape_n, block_n)
        names = ("m", "n", "linear", "iteration", "valid", "group", "before", "start", "end")
        self._state = {name: alloc_var("int32") for name in names} if stateful else {}

    def _variable(self, name: str) -> Variable:
        if not self._state:
            raise fault("bad-argument", "a tile scheduler with `stateful=False` has only `coord`")
        return self._state[name]

    def _now(self, name: str) -> Scalar:
        return self._variable(name).read()

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            self._variable(name).write(value)

    m_idx = property(lambda self: self._now("m"))
    n_idx = property(lambda self: self._now("n"))
    linear_idx = property(lambda self: self._now("linear"))
    current_iter = property(lambda self: self._now("iteration"))

    def _place(self, number: Any, rows: Any) -> tuple[Any, Any]:
        """Bands of `group_m` rows are cut into panels. The rest of a band goes by columns, and of the grid by rows."""
        height, width = self.group_m, _PANEL // self.group_m
        band, within = divmod(scalar(number), height * self.columns)
        (column, down), panels = divmod(within, height), self.columns // width
        panel, across = divmod(column, width)
        turned = if_then_else(band % 2 == 1, panels - 1 - panel, panel) if self.snake else panel
        column = if_then_else(panel < panels, turned * width + (across ^ down if self.xor_n else across), column)
        is_in_a_band = band < rows // height
        plain_row, plain_column = divmod(scalar(number), self.columns)
        return if_then_else(is_in_a_band, band * height + down, plain_row), if_then_else(
            is_in_a_band, column, plain_column
        )

    def coord(self, block_idx: Any) -> tuple[Any, Any]:
        return self._place(block_idx, self.rows)

    def update_current_idx(self, linear_idx: Any) -> None:
        self._go_to(linear_idx, self.rows)

    def _go_to(self, number: Any, rows: Any, first_row: Any = 0) -> None:
        m, n = self._place(number, rows)
        self._set(m=first_row + m, n=n)

    def init(self, core_id: Any) -> None:
        self._set(iteration=0, linear=core_id)
        self._find(self._now("linear"))

    def next_block(self) -> None:
        self._set(iteration=self._now("iteration") + 1, linear=self._now("linear") + self.num_cores)
        self._find(self._now("linear"))

    def _find(self, number: Scalar) -> None:
        raise fault("unsupported-op", "Bevel's tile schedulers cannot be extended", "use one of the four that it has")

    def valid(self) -> Any:
        return self._now("valid") != 0

    def get_actual_m(self, m_block_idx: Any) -> Any:
        return minimum(self.shape_m - m_block_idx * self.block_m, self.block_m)

    def get_actual_n(self, n_block_idx: Any) -> Any:
        return minimum(self.shape_n - n_block_idx * self.block_n, self.block_n)

    def tile(self) -> tuple[Any, ...]:
        """Its first row and column, and how many of each it has."""
        m, n = self._now("m"), self._now("n")
        return m * self.block_m, n * self.block_n, self.get_actual_m(m), self.get_actual_n(n)


class AscendTileScheduler(AscendBaseTileScheduler):
    def _find(self, number: Scalar) -> None:
        self._go_to(number, self.rows)
        self._set(valid=number < self.rows * self.columns)


class AscendBatchedTileScheduler(AscendBaseTileScheduler):
    def __init__(self, *, num_groups: Any, **others: Any) -> None:
        super().__init__(**others)
        self.num_groups = num_groups

    def _find(self, number: Scalar) -> None:
        batch, within = divmod(number, self.rows * self.columns)
        self._go_to(within, self.rows)
        self._set(group=batch, valid=number < self.rows * self.columns * self.num_groups)

    def batch(self) -> Scalar:
        return self._now("group")

    get_batch_idx = batch


class _Grouped(AscendBaseTileScheduler):
    """`grouped_layout` has the end of each group. The next starts at a multiple of `alignment`."""

    def __init__(self, *, grouped_layout: Any, num_groups: Any, alignment: int = 256, **others: Any) -> None:
        super().__init__(**others)
        self.ends, self.num_groups, self.alignment = grouped_layout, num_groups, alignment

    def init(self, core_id: Any) -> None:
        self._set(group=0, before=0, start=0, end=self.ends[0])
        super().init(core_id)

    def _length(self) -> Scalar:
        return self._now("end") - self._now("start")

    def _tiles(self) -> Any:
        """Of the group in hand."""
        raise NotImplementedError

    def _seek(self, number: Scalar) -> Scalar:
        """Goes on to the group that has this tile, and gives its number in that."""

        def enter() -> None:
            start = ceildiv(self._now("end"), self.alignment) * self.alignment
            self._set(before=self._now("before") + self._tiles(), start=start, end=self.ends[self._now("group")])

        def advance() -> None:
            self._set(group=self._now("group") + 1)
            device().branch(condition(self._now("group") < self.num_groups), enter)

        repeat_while(
            lambda: (self._now("group") < self.num_groups) & (number >= self._now("before") + self._tiles()), advance
        )
        self._set(valid=self._now("group") < self.num_groups)
        return number - self._now("before")

    def get_group_idx(self) -> Scalar:
        return self._now("group")


class AscendMGroupedTileScheduler(_Grouped):
    """Each group has its own rows, padded to whole tiles."""

    def _tiles(self) -> Any:
        return ceildiv(self._length(), self.block_m) * self.columns

    def _find(self, number: Scalar) -> None:
        within = self._seek(number)
        self._go_to(within, ceildiv(self._length(), self.block_m), self._now("start") // self.block_m)

    def get_actual_m(self, m_block_idx: Any) -> Any:
        return self.block_m

    group = _Grouped.get_group_idx


class AscendKGroupedTileScheduler(_Grouped):
    """Each group has its own part of the inner axis, and all the tiles unless that is empty."""

    def __init__(self, *, shape_k: Any, **others: Any) -> None:
        super().__init__(**others)

    def _tiles(self) -> Any:
        return if_then_else(self._length() > 0, self.rows * self.columns, 0)

    def _find(self, number: Scalar) -> None:
        self._go_to(self._seek(number), self.rows)

    def get_k_idx_base(self) -> Scalar:
        return self._now("start")

    def get_sf_idx_base(self) -> Scalar:
        return self._now("start") // _K_PER_SCALE_PAIR

    def get_shape_k(self) -> Scalar:
        return self._length()

    def group(self) -> tuple[Scalar, ...]:
        return self.get_group_idx(), self.get_k_idx_base(), self.get_shape_k(), self.get_sf_idx_base()
