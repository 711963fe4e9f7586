"""Error-compensated rounding onto the block grids, after GPTQ (Frantar et al., 2022)."""

import torch
from torch import Tensor

from lowprec.errors import RunError
from lowprec.kernels.blocks import BLOCK, encode, levels
from lowprec.quant.blocks import Blocks, row_chunks
from lowprec.quant.rtn import choose_scales, nearest_codes

# The diagonal grows by these shares of itself and of its median, to guard against directions that the calibration text
# missed. Not of its mean: a few inputs can be a million times the rest, and would swamp them.
DAMPING, FLOOR = 0.25, 0.03
_PANEL = 64  # columns rounded before their errors reach the rest in one matmul
# The levels on which a block's largest value is tried: either end of the grid, and a little short of and beyond it.
_PEAKS = {
    "q8_0": (127,),
    "q4_0": (-7.0, -7.3, -7.6, -7.8, -8.0, -8.2, -8.4, -8.7, -9.0, -9.5, 6.7, 7.0, 7.3, 7.7),
    "iq4_nl": (-104, -112, -118, -123, -127, -131, -136, -142, -150, 100, 107, 113, 119, 126),
}


def tamed(inputs: Tensor) -> Tensor:
    """`inputs` [tokens, width] with the few huge rows shrunk, as they should enter the Hessian.

    A text's first token can be a thousand times the others, and GPTQ would spoil every weight to suit it.
    """
    norms = inputs.norm(dim=1, keepdim=True)
    limit = 3 * norms.median()
    return inputs * (limit / norms).where((norms > limit) & (limit > 0), 1)


@torch.no_grad()
def gptq(weight: Tensor, hessian: Tensor, format: str) -> Blocks:
    """Round `weight` [outputs, inputs] so as to keep its outputs on inputs X with `hessian` = XᵀX."""
    if not hessian.isfinite().all():
        raise RunError("The model's activations are NaN or infinite on the calibration text. Check its weights.")
    excited = hessian.diagonal()[hessian.diagonal() > 0]
    hessian = hessian.float() / (excited.median() if len(excited) else 1)
    hessian.diagonal().mul_(1 + DAMPING).add_(FLOOR)
    # The busiest inputs go first, while the most columns remain to absorb their errors.
    order = hessian.diagonal().argsort(descending=True, stable=True)
    spread = _inverse_factor(hessian[order][:, order])
    importance = (spread.diagonal() ** -2)[order.argsort()].view(-1, BLOCK)  # what an error in each column costs
    weight = weight.float().contiguous()
    blocks = weight.unflatten(1, (-1, BLOCK))
    chunks = row_chunks(weight.shape, weight.device)
    scales = torch.cat([choose_scales(blocks[rows], format, _PEAKS[format], importance) for rows in chunks])
    codes = _round_columns(weight, scales, order, spread, format).unflatten(1, (-1, BLOCK))
    return Blocks(format, encode(_refit(weight, levels(codes, format), scales, hessian), codes, format))


def _inverse_factor(hessian: Tensor) -> Tensor:
    """The upper triangular U with UᵀU = H⁻¹, from one factorization: reversing H's order turns lower into upper."""
    lower = torch.linalg.cholesky(hessian.flip(0, 1).cpu().double()).float().to(hessian.device)
    identity = torch.eye(len(hessian), device=hessian.device)
    return torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True).contiguous()


def _round_columns(weight: Tensor, scales: Tensor, order: Tensor, spread: Tensor, format: str) -> Tensor:
    """Round a column at a time, moving each one's error onto the columns still to come."""
    columns, by_block = weight.T[order].contiguous(), scales[..., 0].T.contiguous()
    codes = torch.empty(columns.shape, dtype=torch.int8, device=weight.device)
    shares, places = spread / spread.diagonal()[:, None], order.tolist()
    for start in range(0, len(columns), _PANEL):
        end = min(start + _PANEL, len(columns))
        for index in range(start, end):
            scale = by_block[places[index] // BLOCK]
            codes[places[index]] = code = nearest_codes(columns[index], scale, format)
            error = columns[index].addcmul_(levels(code, format), scale, value=-1)
            columns[index + 1 : end].addr_(shares[index, index + 1 : end], error, alpha=-1)
        columns[end:].addmm_(shares[start:end, end:].T, columns[start:end], alpha=-1)
    return codes.T.contiguous()


def _refit(weight: Tensor, unscaled: Tensor, scales: Tensor, hessian: Tensor) -> Tensor:
    """With the codes settled, move each block's scale in turn to where the outputs' error is least."""
    scales = scales.clone()
    slope = (weight - (unscaled * scales).flatten(1)) @ hessian
    for block in range(scales.shape[1]):
        span, values = slice(block * BLOCK, (block + 1) * BLOCK), unscaled[:, block]
        curvature = (values @ hessian[span, span] * values).sum(1, keepdim=True)
        step = (values * slope[:, span]).sum(1, keepdim=True) / curvature.clamp(min=1e-12)
        moved = (scales[:, block] + step).half().float()
        slope.addmm_(values * (moved - scales[:, block]), hessian[span], alpha=-1)
        scales[:, block] = moved
    return scales
