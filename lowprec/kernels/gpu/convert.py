"""Conversion and gradient accumulation."""

import triton
import triton.language as tl
from torch import Tensor, autograd

from lowprec.kernels.gpu.dtypes import narrow, random_bits, run, widen
from lowprec.kernels.rounding import ROUNDINGS

_BLOCK = 2048


@triton.jit(do_not_specialize=["key", "offset"])
def convert_kernel(  # type: ignore[no-untyped-def]
    out, x, size, key: tl.int64, offset: tl.int64, ROUNDING: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr
):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = widen(tl.load(x + index, index < size, 0))
    if ADD:
        value += widen(tl.load(out + index, index < size, 0))
    tl.store(out + index, narrow(value, out, random_bits(key, offset + index), ROUNDING), index < size)


def convert(out: Tensor, x: Tensor, rounding: str, key: int, offset: int, add: bool = False) -> None:
    if size := x.numel():
        constants = {"ROUNDING": ROUNDINGS.index(rounding), "ADD": add, "BLOCK": _BLOCK}
        run(convert_kernel, (triton.cdiv(size, _BLOCK),), out, x, size, key, offset, **constants)
        autograd.graph.increment_version(out)
