"""Reductions, scans, and ops that sort."""

import torch
from torch import bfloat16, float16, int16, int32

from .table import between, flags, floats, integers, row

row("sum", torch.sum, between(0, 1, 41, 301))
row("sum_dim", lambda x: x.sum(1), floats(7, 45, 13), sample=True)
row("mean", lambda x: x.mean((0, 2), keepdim=True), floats(7, 45, 13, dtype=float16))
row("prod", lambda x: x.prod(1), between(0.7, 1.3, 19, 37))
row("amax", lambda x: x.amax((0, 2)), floats(7, 45, 13, dtype=bfloat16))
row("aminmax", lambda x: torch.aminmax(x, dim=1), floats(19, 37))
row("max", torch.max, integers(-9999, -5, 41, 301, dtype=int32))
row("max_dim", lambda x: x.max(1), floats(19, 137))
row("min_dim", lambda x: x.min(0), floats(19, 137))
row("argmax", lambda x: x.argmax(1), floats(19, 137), sample=True)
row("argmin", torch.argmin, floats(41, 301))
row("all", lambda x: x.all(1), flags(19, 37, share=0.98))
row("any", lambda x: x.any(0), flags(19, 37, share=0.03))
row("count_nonzero", lambda x: torch.count_nonzero(x, 1), integers(0, 3, 19, 137, dtype=int32))
row("var_mean", lambda x: torch.var_mean(x, 1), floats(19, 137))
row("std", torch.std, floats(41, 301))
row("vector_norm", lambda x: torch.linalg.vector_norm(x, dim=1), floats(19, 137), sample=True)
row("vector_norm_3", lambda x: torch.linalg.vector_norm(x, 3), floats(19, 137))
row("trace", torch.trace, floats(37, 45))
row("dot", torch.dot, between(0, 1, 5003), between(0, 1, 5003))

row("cumsum", lambda x: x.cumsum(1), floats(7, 100), sample=True)
row("cumsum_long", lambda x: x.cumsum(0), integers(-9, 9, 40_003, dtype=int32))
row("cummax", lambda x: x.cummax(1), floats(7, 100))
row("cummin", lambda x: x.cummin(1), integers(-50, 50, 3, 45, 5, dtype=int32))

row("sort", lambda x: x.sort(stable=True), floats(5, 137))
row("sort_descending", lambda x: x.sort(dim=0, descending=True, stable=True), integers(-20, 20, 137, 3, dtype=int16))
row("sort_long", lambda x: x.sort(stable=True), floats(4100, dtype=float16))  # programs wait for one another
row("topk", lambda x: x.topk(5), floats(7, 137))
row("topk_smallest", lambda x: x.topk(7, largest=False), floats(3, 700))
row("quantile", lambda x, q: x.quantile(q, 1), floats(7, 45), between(0, 1, 3))
row("unique", lambda x: x.unique(return_inverse=True, return_counts=True), integers(-40, 40, 301, dtype=int32))
row("unique_consecutive", lambda x: x.unique_consecutive(return_counts=True), integers(0, 3, 301, dtype=int32))
row("isin", torch.isin, integers(0, 99, 19, 37), integers(0, 99, 23))
row("bincount", torch.bincount, integers(0, 45, 703))
