"""Products of fp32 matrices to about 15 bits, on the integer matmul. That is enough to choose codes of 4 to 8 bits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lowprec.kernels.dispatch import library_for
from lowprec.kernels.matmul import exact_requested, operand
from lowprec.kernels.memory import empty

_WITH_INTEGERS = ("avx2", "avx512")  # the other kernel sets are no faster than torch
_SMALLEST = 64  # along any axis; below it, packing the operands costs more than is gained


def close_product(a: Tensor, b: Tensor, addend: Tensor | None = None) -> Tensor:
    """`a @ b + addend`, which is one row or a whole matrix. docs/kernels.md bounds the error."""
    library = library_for(a) if a.dtype == b.dtype == torch.float32 and not exact_requested() else None
    if library is None or library.name not in _WITH_INTEGERS or min(*a.shape, *b.shape) < _SMALLEST:
        return a @ b if addend is None else torch.addmm(addend, a, b)
    out = empty(a, (len(a), b.shape[1]), a.dtype)
    if len(b) != a.shape[1] or not (addend is None or addend.shape in (out.shape, out.shape[1:])):
        raise ValueError(f"Cannot multiply {tuple(a.shape)} by {tuple(b.shape)}, or add to that")
    added = (None, 0) if addend is None else (addend.float().contiguous(), out.shape[1] * (addend.ndim - 1))
    operands = (*operand(a, None), *operand(b.T, None))
    library.call("matmul", *operands, *out.shape, len(b), out, out.dtype, *added, False, None, 1.0)
    return out


class CloseProducts(TorchDispatchMode):
    """Within this context, stock layers multiply with `close_product`, forward and backward."""

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.mm.default:
            return close_product(*args)
        if func is torch.ops.aten.addmm.default and not kwargs and args[0].shape == args[2].shape[1:]:
            return close_product(args[1], args[2], args[0])
        return func(*args, **(kwargs or {}))
