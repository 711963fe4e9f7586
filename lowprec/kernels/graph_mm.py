"""A product for each segment of rows, on the kernels of matmul.py."""

import itertools

import torch
from torch import Tensor

from lowprec.kernels import gpu
from lowprec.kernels.dispatch import library_for, op, require, require_alike
from lowprec.kernels.matmul import exact_requested, matmul, onednn_is_faster


def _output(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return a.new_empty((len(a), b.shape[2]) if b.ndim == 3 else (len(offsets) - 1, a.shape[1], b.shape[1]))


@op(fake=_output)
def segment_products(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """`a[segment r] @ b[r]` for a stack of matrices `b`; for one matrix, the stack of `a[segment].T @ b[segment]`.

    The caller has checked the values of `offsets`.
    """
    require_alike("segment_mm", a, b)
    outer = b.ndim == 2
    fits = len(a) == len(b) if outer else b.shape[:2] == (len(offsets) - 1, a.shape[1])
    require(fits, f"Cannot multiply {len(offsets) - 1} segments of {tuple(a.shape)} by {tuple(b.shape)}")
    out = _output(a, b, offsets)
    if outer or a.numel() == 0:
        out.zero_()
    if out.numel() == 0 or a.numel() == 0:
        return out
    a, transposed = a.contiguous(), not outer and b.mT.is_contiguous()
    b = b if transposed else b.contiguous()
    bf16 = a.dtype == torch.bfloat16
    if gpu.serves(a):
        from lowprec.kernels.gpu.graph_mm import launch

        launch(a, b, out, offsets)
    elif (library := library_for(a)) and a.itemsize == 2 and not (bf16 and onednn_is_faster()):
        sizes = (len(offsets) - 1, a.shape[1], out.shape[-1])
        exact = not bf16 or exact_requested()
        library.call("segment_mm", a, b, out, a.dtype, offsets, *sizes, transposed, outer, exact)
    else:
        for r, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
            rows = a[start:end]
            left, right, into = (rows.T, b[start:end], out[r]) if outer else (rows, b[r], out[start:end])
            if start < end and a.itemsize == 2:
                into.copy_(matmul(left, right.T))
            elif start < end:
                torch.mm(left, right, out=into)
    return out
