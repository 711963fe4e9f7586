"""A graph, and the orders in which kernels walk its edges."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.kernels.dispatch import require
from lowprec.kernels.sparse import as_indices, check_range, offsets_of


class Walk(NamedTuple):
    """Edges grouped by one of their ends, and in the caller's order within a group."""

    offsets: Tensor
    rows: dict[str, Tensor | None]  # each position's source "u", destination "v" and edge "e"; None counts up


def integers(name: str, values: Tensor | Sequence[int], device: torch.device | None = None) -> Tensor:
    """A tensor, array or list as an int64 vector. A tensor must be on `device` already, if one is given."""
    if not isinstance(values, Tensor):
        values = torch.as_tensor(values, dtype=None if len(values) else torch.int64, device=device)
    return as_indices(name, values, device or values.device)


class Graph:
    """Directed edges from `src[i]` to `dst[i]`, repeats and loops included. Build it once: it keeps its sorted forms.

    `num_nodes` is by default one more than the largest index.
    """

    def __init__(self, src: Tensor | Sequence[int], dst: Tensor | Sequence[int], num_nodes: int | None = None) -> None:
        src = integers("src", src)
        dst = integers("dst", dst, src.device)
        require(len(src) == len(dst), f"src has {len(src)} edges and dst has {len(dst)}")
        self._ends = torch.stack([src, dst])  # a copy, so that the indices stay as they were checked
        if num_nodes is None:
            num_nodes = max(0, int(self._ends.max()) + 1) if len(src) else 0
        self._num_nodes = operator.index(num_nodes)
        require(num_nodes >= 0, f"num_nodes must be at least 0, not {num_nodes}")
        check_range("src", src, num_nodes)
        check_range("dst", dst, num_nodes)
        self._walks: dict[str, Walk] = {}

    @property
    def num_nodes(self) -> int:
        return self._num_nodes

    @property
    def num_edges(self) -> int:
        return self._ends.shape[1]

    @property
    def device(self) -> torch.device:
        return self._ends.device

    def to(self, device: torch.device | str) -> "Graph":
        ends = self._ends.to(device)
        return self if ends is self._ends else Graph(ends[0], ends[1], self.num_nodes)

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, device='{self.device}')"

    def _walk(self, by: str) -> Walk:
        if by not in self._walks:
            ends = self._ends["uv".index(by)]
            order = ends.argsort(stable=True)
            offsets = offsets_of(ends.bincount(minlength=self.num_nodes), self.num_edges)
            self._walks[by] = Walk(offsets, {"u": self._ends[0][order], "v": self._ends[1][order], "e": order})
        return self._walks[by]
