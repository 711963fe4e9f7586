"""Compare a kernel set with the portable one, since a build may first meet its hardware on a user's machine."""

import torch
from torch import Tensor

from lowprec.kernels.cpu.library import Library


def _results(library: Library) -> tuple[list[Tensor], list[Tensor]]:
    """Outputs that must be identical in every build, and outputs that must be close."""
    rows, depth = 53, 210
    # Every factory call names its dtype and device, since this may run under a user's torch defaults.
    x = torch.randn(rows, depth, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    same = [torch.empty_like(x, dtype=dtype) for dtype in (torch.bfloat16, torch.float16)]
    for out in same:
        library.call("convert", x, x.dtype, out, out.dtype, x.numel(), 1, 12345, 0)
    operand = (same[0], torch.bfloat16, 2 * depth, False)
    product, gated = x.new_empty(rows, rows), torch.empty_like(x)
    library.call("matmul", *operand, *operand, rows, rows, depth, product, x.dtype, None, 0, False, None, 1 / depth)
    library.call("gated", x, x, gated, x.dtype, x.numel(), False)
    return same, [product, gated]


def agrees(candidate: Library, portable: Library) -> bool:
    (same, close), (expected_same, expected_close) = _results(candidate), _results(portable)
    return all(map(torch.equal, same, expected_same)) and all(
        torch.allclose(ours, theirs, rtol=0, atol=1e-3) for ours, theirs in zip(close, expected_close, strict=True)
    )
