"""Conversion between fp32, bf16 and fp16, and the other passes that touch each element once."""

import torch
from torch import Tensor

from lowprec.kernels import gpu
from lowprec.kernels.cpu.library import DTYPE_CODES
from lowprec.kernels.dispatch import library_for, op, require, require_alike, wide
from lowprec.kernels.random import bits_like, draw_seed, make_key
from lowprec.kernels.rounding import ROUNDINGS, reference_chunk, round_to
from lowprec.precision.kinds import kind_of

_SUMMED_AT_ONCE = 1 << 24


def convert(
    x: Tensor,
    dtype: torch.dtype,
    *,
    rounding: str = "nearest",
    seed: int | None = None,
    step: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """`x` in `dtype`, rounded to `nearest` (ties to even), `nearest_away` (ties away from zero) or `stochastic`.

    Stochastic bits depend only on `seed`, `step` and each element's row-major index. The result has no gradient.
    """
    require(rounding in ROUNDINGS, f"Unknown rounding {rounding!r}; use one of {', '.join(ROUNDINGS)}")
    for given in (x.dtype, dtype):
        require(given in DTYPE_CODES, f"convert works on torch.float32, bfloat16 and float16, not {given!r}")
    if out is not None:
        require(
            (out.shape, out.dtype, out.device) == (x.shape, dtype, x.device),
            f"out must be {tuple(x.shape)} {dtype} on {x.device}, not {tuple(out.shape)} {out.dtype} on {out.device}",
        )
    key = make_key(draw_seed() if seed is None else seed, step) if rounding == "stochastic" else 0
    direct = out is not None and out.is_contiguous() and not _may_overlap(out, x)
    result = out if out is not None and direct else x.new_empty(x.shape, dtype=dtype)
    with torch.no_grad():
        convert_into(result, x.contiguous(), rounding, key, 0)
        return result if out is None or direct else out.copy_(result)


def _may_overlap(first: Tensor, second: Tensor) -> bool:
    """By address, since views of one NumPy array each have a storage of their own."""
    if torch.compiler.is_compiling() or first.is_meta:  # there are no addresses
        return True
    a, b = first.untyped_storage(), second.untyped_storage()
    return a.data_ptr() < b.data_ptr() + b.nbytes() and b.data_ptr() < a.data_ptr() + a.nbytes()


@op(fake=lambda *_: None, mutates=("out",))
def convert_into(out: Tensor, x: Tensor, rounding: str, key: int, offset: int) -> None:
    """Convert contiguous `x`, a part of a tensor that starts at element `offset` of the whole."""
    require(out.shape == x.shape and out.device == x.device, "out must have x's shape and device")
    require(out.is_contiguous() and x.is_contiguous(), "out and x must be contiguous")
    if gpu.serves(x) and gpu.serves(out):
        from lowprec.kernels.gpu.convert import convert as launch

        launch(out, x, rounding, key, offset)
    elif (library := library_for(x)) and library_for(out):
        library.call("convert", x, x.dtype, out, out.dtype, x.numel(), ROUNDINGS.index(rounding), key, offset)
        torch.autograd.graph.increment_version(out)
    elif rounding == "nearest":
        out.copy_(x)
    else:
        for start in range(0, x.numel(), chunk := reference_chunk(x.device)):
            part = x.view(-1)[start : start + chunk].float()
            bits = bits_like(part, key, offset + start) if rounding == "stochastic" else None
            out.view(-1)[start : start + chunk] = round_to(part, out.dtype, rounding, bits)


@op(fake=lambda *_: None, mutates=("total",))
def accumulate(total: Tensor, x: Tensor, key: int, offset: int) -> None:
    """`total += x`, rounded stochastically so that an `x` below half of `total`'s last place still counts."""
    require_alike("accumulate", total, x)
    require(total.shape == x.shape and total.is_contiguous(), "total must be contiguous and have x's shape")
    x = x.contiguous()
    if gpu.serves(total):
        from lowprec.kernels.gpu.convert import convert as launch

        launch(total, x, "stochastic", key, offset, add=True)
        return
    if library := library_for(total):
        library.call("accumulate", total, x, x.dtype, x.numel(), key, offset)
        return
    for start in range(0, x.numel(), chunk := reference_chunk(x.device)):
        part = total.view(-1)[start : start + chunk]
        exact = wide(part) + x.view(-1)[start : start + chunk]
        part.copy_(round_to(exact, total.dtype, "stochastic", bits_like(part, key, offset + start)))


@op(fake=lambda x: x.new_empty((), dtype=torch.float32))
def sum_squares(x: Tensor) -> Tensor:
    """An fp32 scalar, which is not finite if any element is not."""
    if library := library_for(x):
        grain = 1 << 15
        sums = x.new_empty(-(-x.numel() // grain), dtype=torch.float32)
        library.call("sum_squares", x.contiguous(), x.dtype, x.numel(), grain, sums)
        return sums.sum(dtype=torch.float64).float()
    if kind_of(x.device).linear_algebra and not x.is_cpu:  # where torch widens as it reads
        return torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)).square().float()
    parts = x.reshape(-1).split(_SUMMED_AT_ONCE)
    return torch.stack([part.float().square().sum() for part in parts]).sum()
