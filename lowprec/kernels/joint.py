"""The products of linear layers that share an input, such as Q, K and V, in one call to the CPU kernels.

The input is packed once, and its gradient is summed before its one rounding. All tensors are contiguous, but for the
weights' rows. `nn/joint.py` checks that, and each layer's own product is the reference.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lowprec.kernels import int8 as definition
from lowprec.kernels.cpu.library import Addresses, Argument
from lowprec.kernels.dispatch import active_library
from lowprec.kernels.matmul import method, operand, stored_shape
from lowprec.kernels.memory import empty

MOST_PARTS = 3
PANEL = 32  # each part but the last has a multiple of so many outputs


def panel_bytes(rows: int, depth: int) -> int:
    """Of a matrix that is packed as int8. A row's block has a scale and a correction."""
    row = depth + -depth % definition.ROTATION + 8 * math.ceil(depth / definition.BLOCK)
    return (rows + -rows % PANEL) * row


@functools.lru_cache(maxsize=256)
def _table(numbers: tuple[int, ...]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def _call(function: str, *arguments: Argument) -> None:
    library = active_library()
    assert library
    library.call(function, *arguments)


class JointWeights:
    """Up to three matrices, each with a row for each output: values, or the bytes of its format."""

    def __init__(self, weights: Sequence[Tensor], formats: Sequence[str | None]) -> None:
        self.weights, self.formats, self.depth = weights, formats, stored_shape(weights[0], formats[0])[1]
        self.widths = [len(weight) for weight in weights]
        numbers = (n for pair in zip(weights, formats, strict=True) for n in (*operand(*pair)[1:3], len(pair[0])))
        self._shapes = _table(tuple(numbers)), len(weights), self.depth

    def panels(self, backward: bool) -> Tensor | None:
        """The weights rounded to int8, as the forward or the backward product reads them. None if one is not finite."""
        shape = (self.depth, sum(self.widths)) if backward else (sum(self.widths), self.depth)
        cells = torch.empty(panel_bytes(*shape), dtype=torch.uint8, device="cpu")
        refused = torch.zeros(1, dtype=torch.bool, device="cpu")
        _call("pack_int8", Addresses(self.weights), *self._shapes, backward, cells, refused)
        return None if refused else cells

    def project(
        self,
        x: Tensor,
        biases: Sequence[Tensor | None],
        int8: bool,
        panels: Tensor | None = None,
        low: Tensor | None = None,
        ups: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """Each `x @ weight.T + bias`. With adapters, each also gains its columns of `low` times its `up.T`."""
        results = [empty(x, (*x.shape[:-1], width)) for width in self.widths]
        product = (Addresses(self.weights), *self._shapes, panels, method(x.dtype, int8))
        update = Addresses(ups), ups[0].shape[1] if ups else 0, low
        rows = x.numel() // self.depth
        _call("joint_matmul", *product, x.dtype, rows, x, Addresses(results), Addresses(biases), *update)
        return results

    def input_gradient(
        self,
        grads: Sequence[Tensor],
        int8: bool,
        panels: Tensor | None = None,
        low: Tensor | None = None,
        downs: Tensor | None = None,
    ) -> Tensor:
        """The sum of each `grad @ weight`, and of `low @ downs`."""
        result = empty(grads[0], (*grads[0].shape[:-1], self.depth))
        product = (Addresses(self.weights), *self._shapes, panels, method(result.dtype, int8))
        update = downs, 0 if downs is None else len(downs), low
        rows = result.numel() // self.depth
        _call("joint_input_gradient", *product, result.dtype, rows, Addresses(grads), result, *update)
        return result

    def weight_gradients(self, grads: Sequence[Tensor], x: Tensor, int8: bool) -> Sequence[Tensor]:
        """Each `grad.T @ x`."""
        result, rows = empty(x, (sum(self.widths), self.depth)), x.numel() // self.depth
        _call("joint_weight_gradient", *self._shapes, method(x.dtype, int8), x.dtype, rows, Addresses(grads), x, result)
        return result.split(self.widths)
