"""A few trained rows in a frozen embedding or output layer, which take the place of the frozen ones."""

from typing import Any

import torch
from torch import Tensor, nn

from lowprec.nn.matrix import Matrix


class TrainedRows(nn.Module):
    """`rows` are those of the tokens `ids`, in rising order. A tied embedding and head share one `rows`."""

    ids: Tensor

    def __init__(self, base: nn.Module, ids: list[int], rows: nn.Parameter) -> None:
        super().__init__()
        self.base_layer, self.rows = base, rows
        self.register_buffer("ids", torch.tensor(ids), persistent=False)

    def __getattr__(self, name: str) -> Any:
        """Models read their embedding's and their head's own attributes, such as `weight` and `padding_idx`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("base_layer"), name)


class EmbeddingRows(TrainedRows):
    def __init__(self, base: nn.Module, ids: list[int], rows: nn.Parameter, scale: float) -> None:
        super().__init__(base, ids, rows)
        self.scale = scale

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.searchsorted(self.ids, tokens.contiguous()).clamp(max=len(self.ids) - 1)
        trained = Matrix(self.rows).lookup(places, self.rows.dtype) * self.rows.new_tensor(self.scale)
        return torch.where((self.ids[places] == tokens)[..., None], trained, self.base_layer(tokens))


class HeadRows(TrainedRows):
    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias[self.ids]
        return self.base_layer(hidden).index_copy(-1, self.ids, Matrix(self.rows).project(hidden, bias))
