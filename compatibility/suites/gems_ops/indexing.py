"""Ops that move elements: by index, by mask or by shape."""

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, int8, int32

from .table import distinct, flags, floats, integers, row

row("gather", lambda x, at: x.gather(1, at), floats(19, 37), integers(0, 37, 19, 11), backward=True)
row("scatter", lambda x, at, y: x.scatter(1, at, y), floats(19, 37), distinct(37, 19, 11), floats(19, 11))
row("scatter_add", lambda x, at, y: x.scatter_add_(0, at, y), floats(7, 37), integers(0, 7, 19, 37), floats(19, 37))
row("index", lambda x, i, j: x[i, j], floats(19, 37, 5), integers(0, 19, 7, 1), integers(0, 37, 11))
row("index_put", lambda x, at, y: x.index_put([at], y, True), floats(19, 37), integers(0, 19, 45), floats(45, 37))
row("index_add", lambda x, at, y: x.index_add(1, at, y, alpha=2), floats(19, 37), distinct(37, 11), floats(19, 11))
row("index_select", lambda x, at: x.index_select(1, at), floats(19, 37), integers(0, 37, 23), sample=True)
row("embedding", lambda at, table: F.embedding(at, table, 3), integers(0, 19, 5, 9), floats(19, 37), backward=True)
row("one_hot", lambda at: F.one_hot(at, 37), integers(0, 37, 5, 9))
row("masked_select", torch.masked_select, floats(41, 301), flags(301))
row("masked_scatter", torch.masked_scatter, floats(19, 37), flags(19, 37), floats(703))
row("nonzero", torch.nonzero, flags(7, 9, 11, share=0.2))
row("select_scatter", lambda x, y: x.select_scatter(y, 1, 4), floats(7, 9, 11), floats(7, 11))
row("slice_scatter", lambda x, y: x.slice_scatter(y, 1, 2, 35, 3), floats(19, 37), floats(19, 11))

row("cat", lambda *xs: torch.cat(xs, 1), floats(7, 5, 3), floats(7, 19, 3), floats(7, 1, 3), sample=True)
row("stack", lambda *xs: torch.stack(xs, 1), *[floats(19, 37, dtype=bfloat16)] * 3)
row("vstack", lambda *xs: torch.vstack(xs), integers(-9, 9, 5, 37, dtype=int8), integers(-9, 9, 19, 37, dtype=int8))
row("pad", lambda x: F.pad(x, (2, 3, 0, 1), value=1.5), floats(3, 19, 37))
row("pad_reflect", lambda x: F.pad(x, (2, 3, 4, 1), "reflect"), floats(2, 3, 9, 11, dtype=float16))
row("pad_replicate", lambda x: F.pad(x, (2, 3), "replicate"), floats(2, 3, 37))
row("flip", lambda x: x.flip(0, 2), floats(7, 9, 11))
row("roll", lambda x: x.roll((2, -5), (0, 1)), floats(19, 37))
row("tile", lambda x: x.tile(2, 1, 3), integers(-99, 99, 9, 11, dtype=int32))
row("repeat_interleave", lambda x, times: x.repeat_interleave(times, 0), floats(19, 5), integers(0, 4, 19))
row("triu", lambda x: x.triu(2), floats(19, 37), sample=True)
row("tril", lambda x: x.tril(-1), floats(3, 19, 37))
row("diag", lambda x: x.diag(-2), floats(37))
row("diag_embed", lambda x: x.diag_embed(1), floats(3, 19))
row("kron", torch.kron, floats(5, 7), floats(3, 11))
row("pixel_unshuffle", lambda x: F.pixel_unshuffle(x, 3), floats(2, 3, 9, 15))
