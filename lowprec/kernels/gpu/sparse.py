"""Rowwise Adagrad. One program owns a row and applies its lookups in order, so nothing is atomic."""

import triton
import triton.language as tl
from torch import Tensor, autograd

from lowprec.kernels.gpu.dtypes import narrow, run, widen


@triton.jit
def adagrad_kernel(  # type: ignore[no-untyped-def]
    weight, state, grad, rows, bags, scales, random, runs, multipliers, width, lr, eps, grad_scale,
    STOCHASTIC: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    p, end = tl.load(runs + tl.program_id(0)), tl.load(runs + tl.program_id(0) + 1)
    row, column = tl.load(rows + p), tl.arange(0, BLOCK)
    live = column < width
    multiplier = tl.load(multipliers + column, live, 0).to(tl.uint32)
    stored, total = tl.load(weight + row * width + column, live, 0), tl.load(state + row)
    while p < end:
        g = widen(tl.load(grad + tl.load(bags + p) * width + column, live, 0)) * grad_scale
        scale = tl.load(scales + p)
        total += tl.sum(g * g) / width * scale * scale
        root = tl.sqrt_rn(total) + eps
        step = tl.where(root == 0, 0.0, tl.div_rn(-lr * scale, root))
        stored = narrow(widen(stored) + g * step, weight, tl.load(random + p).to(tl.uint32) * multiplier, STOCHASTIC)
        p += 1
    tl.store(weight + row * width + column, stored, live)
    tl.debug_barrier()  # every warp has read the state before one overwrites it
    tl.store(state + row, total)


def apply_in_order(
    weight: Tensor,
    state: Tensor,
    grad: Tensor,
    lookups: tuple[Tensor, Tensor, Tensor, Tensor],
    runs: Tensor,
    multipliers: Tensor,
    stochastic: bool,
    lr: float,
    eps: float,
    grad_scale: float,
) -> None:
    width = weight.shape[1]
    arguments = (weight, state, grad, *lookups, runs, multipliers, width, lr, eps, grad_scale)
    block = triton.next_power_of_2(width)
    warps = min(8, triton.cdiv(block, 256))
    run(adagrad_kernel, (len(runs) - 1,), *arguments, STOCHASTIC=stochastic, BLOCK=block, num_warps=warps)
    autograd.graph.increment_version((weight, state))
