"""What GPTQ knows of a matrix's inputs X: their products XᵀX."""

from torch import Tensor

_HUGE = 3  # times the median norm of a token's inputs
_BAND = 256  # rows of the sum that one product adds to


def tamed(inputs: Tensor) -> Tensor:
    """`inputs` [tokens, width] with the few huge rows shrunk, as they should enter the Hessian.

    A text's first token can be a thousand times the others, and GPTQ would spoil every weight to suit it.
    """
    norms = inputs.norm(dim=1, keepdim=True)
    limit = _HUGE * norms.median()
    return inputs * (limit / norms).where((norms > limit) & (limit > 0), 1)


class Hessian:
    def __init__(self, inputs: Tensor) -> None:
        self._upper = inputs.new_zeros(inputs.shape[1], inputs.shape[1])
        self.add(inputs)

    def add(self, inputs: Tensor) -> None:
        rows = tamed(inputs)
        for start in range(0, rows.shape[1], _BAND):  # the upper triangle only, which halves the work
            self._upper[start : start + _BAND, start:].addmm_(rows[:, start : start + _BAND].T, rows[:, start:])

    def total(self) -> Tensor:
        upper = self._upper.triu_()
        return upper + upper.triu(1).T
