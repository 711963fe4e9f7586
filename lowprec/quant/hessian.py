"""What GPTQ knows of a matrix's inputs X: their products XᵀX."""

import torch
from torch import Tensor

from lowprec.kernels.close_products import close_product

_HUGE = 100  # times the median norm of a token's inputs
_BAND = 512  # rows of the sum that one product adds to
_BATCH = 2048  # tokens that are added at once, so that the sum passes through memory less often


def clip_outliers(inputs: Tensor) -> Tensor:
    """`inputs` [tokens, width] with the few huge rows shrunk, as they should enter the Hessian.

    A text's first token can be a thousand times the others, and GPTQ would spoil whole blocks to suit it. It must
    still count for much, since the last layers cancel it and leave its errors.
    """
    norms = inputs.norm(dim=1, keepdim=True)
    limit = _HUGE * norms.median()
    return inputs * (limit / norms).where((norms > limit) & (limit > 0), 1)


class Hessian:
    def __init__(self, inputs: Tensor) -> None:
        self._upper = inputs.new_zeros(inputs.shape[1], inputs.shape[1])
        self._waiting: list[Tensor] = []
        self.add(inputs)

    def add(self, inputs: Tensor) -> None:
        self._waiting.append(clip_outliers(inputs))
        if sum(map(len, self._waiting)) >= _BATCH:
            self._add_waiting()

    def _add_waiting(self) -> None:
        rows, self._waiting = torch.cat(self._waiting), []
        for start in range(0, rows.shape[1], _BAND):  # the upper triangle only, which halves the work
            band = slice(start, start + _BAND)
            self._upper[band, start:] += close_product(rows[:, band].T, rows[:, start:])

    def total(self) -> Tensor:
        """The sum, after which nothing more can be added."""
        if self._waiting:
            self._add_waiting()
        for start in range(0, len(self._upper), _BAND):
            end = start + _BAND
            self._upper[end:, start:end] = self._upper[start:end, end:].T
        return self._upper
