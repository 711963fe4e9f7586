"""Gradients of a table of which a step uses only some rows."""

import torch
from torch import Tensor

from lowprec.kernels.convert import accumulate
from lowprec.kernels.dispatch import require


def sparse_rows(rows: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """A sparse table with these values in these rows, which are distinct and in order."""
    return torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=True, check_invariants=False)


def touched_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of a dense or sparse gradient that are not all zero, and their values."""
    if not grad.is_sparse:
        rows = grad.any(1).nonzero().flatten()
        return rows, grad.index_select(0, rows)
    require(grad.ndim == 2 and grad.sparse_dim() == 1, "A sparse gradient must consist of whole rows of a matrix")
    grad = grad.coalesce()
    places, values = touched_rows(grad.values())
    return grad.indices()[0, places], values


def add_rows(total: Tensor, grad: Tensor, key: int) -> Tensor:
    """The sum of two sparse gradients, rounded as `accumulate` rounds."""
    total, grad = total.coalesce(), grad.coalesce()
    rows = torch.cat([total.indices()[0], grad.indices()[0]]).unique()

    def spread(part: Tensor) -> Tensor:
        places, values = torch.searchsorted(rows, part.indices()[0]), part.values()
        return values.new_zeros(len(rows), values.shape[1]).index_copy_(0, places, values)

    accumulate(sums := spread(total), spread(grad), key, 0)
    return sparse_rows(rows, sums, total.shape)
