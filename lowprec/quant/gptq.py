"""Error-compensated rounding to a block format, after GPTQ (Frantar et al., 2022)."""

import torch
from torch import Tensor

from lowprec.errors import RunError
from lowprec.formats import Fit, Format, block_format
from lowprec.quant.blocks import Blocks, row_chunks

# The diagonal grows by these shares of itself and of its median, to guard against directions that the calibration text
# missed. Not of its mean: a few inputs can be a million times the rest, and would swamp them.
DAMPING, FLOOR = 0.25, 0.03
_PANEL = 64  # columns rounded before their errors reach the rest in one matmul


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
    traits = block_format(format)
    importance = (spread.diagonal() ** -2)[order.argsort()]  # what an error in each column costs
    weight = weight.float().contiguous()
    fit = _fit(weight, importance, traits)
    codes = _round_columns(weight, fit, order, spread, traits).unflatten(1, (-1, traits.group))
    data = traits.pack(fit, codes)
    if traits.group == traits.block:  # otherwise a group's scale is not free to move alone
        traits.write_fit(data, _refit(weight, traits.levels(codes), fit, hessian))
    return Blocks(format, data)


def _fit(weight: Tensor, importance: Tensor, format: Format) -> Fit:
    groups, importance = weight.unflatten(1, (-1, format.group)), importance.view(-1, format.group)
    fits = [format.fit(groups[rows], importance) for rows in row_chunks(weight.shape, weight.device)]
    offsets = [fit.offsets for fit in fits if fit.offsets is not None]
    return Fit(torch.cat([fit.scales for fit in fits]), torch.cat(offsets) if offsets else None)


def _inverse_factor(hessian: Tensor) -> Tensor:
    """The upper triangular U with UᵀU = H⁻¹, from one factorization: reversing H's order turns lower into upper."""
    lower = torch.linalg.cholesky(hessian.flip(0, 1).cpu().double()).float().to(hessian.device)
    identity = torch.eye(len(hessian), device=hessian.device)
    return torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True).contiguous()


def _round_columns(weight: Tensor, fit: Fit, order: Tensor, spread: Tensor, format: Format) -> Tensor:
    """Round a column at a time, moving each one's error onto the columns still to come."""
    columns = weight.T[order].contiguous()
    parts = [part[..., 0].T.contiguous() for part in fit if part is not None]
    by_group = [Fit(*its) for its in zip(*parts, strict=True)]
    codes = torch.empty(columns.shape, dtype=torch.int8, device=weight.device)
    shares, places = spread / spread.diagonal()[:, None], order.tolist()
    for start in range(0, len(columns), _PANEL):
        end = min(start + _PANEL, len(columns))
        for index in range(start, end):
            its = by_group[places[index] // format.group]
            codes[places[index]] = code = format.nearest(columns[index], its)
            error = columns[index].addcmul_(format.levels(code), its.scales, value=-1)
            if its.offsets is not None:
                error.sub_(its.offsets)
            columns[index + 1 : end].addr_(shares[index, index + 1 : end], error, alpha=-1)
        columns[end:].addmm_(shares[start:end, end:].T, columns[start:end], alpha=-1)
    return codes.T.contiguous()


def _refit(weight: Tensor, levels: Tensor, fit: Fit, hessian: Tensor) -> Fit:
    """With the codes settled, move each group's scale in turn to where the outputs' error is least."""
    scales, width = fit.scales.clone(), levels.shape[-1]
    slope = (weight - fit.values(levels.clone()).flatten(1)) @ hessian
    for group in range(scales.shape[1]):
        span, values = slice(group * width, (group + 1) * width), levels[:, group]
        curvature = (values @ hessian[span, span] * values).sum(1, keepdim=True)
        step = (values * slope[:, span]).sum(1, keepdim=True) / curvature.clamp(min=1e-12)
        moved = (scales[:, group] + step).half().float()
        slope.addmm_(values * (moved - scales[:, group]), hessian[span], alpha=-1)
        scales[:, group] = moved
    return Fit(scales, fit.offsets)
