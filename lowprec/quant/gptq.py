"""Error-compensated rounding to a block format, after GPTQ (Frantar et al., 2022).

With the Hessian factored as H = R Rᵀ, R being upper triangular, a row's errors e cost |e R|². Entry k of e R depends
only on the first k columns, so each column in turn is rounded to make its entry least. This needs no inverse of H.
"""

import torch
from torch import Tensor

from lowprec.errors import RunError
from lowprec.formats import Fit, Format, block_format
from lowprec.kernels.close_products import close_product
from lowprec.precision.kinds import kind_of
from lowprec.quant.blocks import Blocks, row_chunks

# The diagonal grows by these shares of itself and of its median, to guard against directions that the calibration text
# missed. Not of its mean: a few inputs can be a million times the rest, and would swamp them.
# The fewer tokens there are for each input, the more is missed, so the floor rises to inputs over tokens, up to 1.
DAMPING, FLOOR = 0.25, 0.03
# Columns that learn of all earlier errors in one large product; and of those within their panel in a small one.
_PANEL, _STRIP = 512, 32
_VALUES_AT_ONCE = 1 << 25  # which bounds the memory that a head takes


class Compensation:
    """What GPTQ makes of `hessian` = XᵀX, for every matrix whose inputs are X. `tokens` is X's length, if known."""

    @torch.no_grad()
    def __init__(self, hessian: Tensor, tokens: int | None = None) -> None:
        diagonal = hessian.diagonal()
        if not diagonal.isfinite().all():
            raise RunError("The model's activations are NaN or infinite on the calibration text. Check its weights.")
        excited = diagonal[diagonal > 0]
        self.hessian = hessian.float() / (excited.median() if len(excited) else 1)
        floor = min(max(FLOOR, len(hessian) / tokens), 1) if tokens else FLOOR
        self.hessian.diagonal().mul_(1 + DAMPING).add_(floor)
        # The busiest inputs go first, while the most columns remain to absorb their errors.
        self.order = self.hessian.diagonal().argsort(descending=True, stable=True)
        # Cholesky's factor is lower triangular, so it is taken in reverse order. With the damping, fp32 is enough.
        reverse = self.order.flip(0)
        reordered = self.hessian.index_select(0, reverse).index_select(1, reverse)
        reordered = reordered if kind_of(hessian.device).linear_algebra else reordered.cpu()
        factor = torch.linalg.cholesky(reordered).T.flip(0, 1)
        factor, pivots = factor.to(hessian.device), factor.diagonal().to(hessian.device, copy=True)
        self.importance = pivots.square()[self.order.argsort()]  # what an error in each column costs
        self.error_feedback = factor.div_(
            pivots[:, None]
        ).contiguous()  # [k, j]: how much of error j column k makes up for

    @torch.no_grad()
    def round(self, weight: Tensor, format: str) -> Blocks:
        """Round `weight` [outputs, inputs] so as to keep its outputs."""
        chunks = row_chunks(weight.shape, torch.device("cpu"), _VALUES_AT_ONCE)
        parts = [self._round(weight[rows].to(self.hessian).contiguous(), block_format(format)) for rows in chunks]
        return Blocks(format, torch.cat(parts)).checked()

    def _round(self, weight: Tensor, format: Format) -> Tensor:
        fit = _fit(weight, self.importance, format)
        codes, entries = self._round_columns(weight, fit, format)
        codes, slopes = codes.unflatten(1, (-1, format.group)), self._slopes(entries)
        del entries
        _refit(slopes, format.levels(codes), fit, self.hessian, format)
        return format.pack(fit, codes)

    def _round_columns(self, weight: Tensor, fit: Fit, format: Format) -> tuple[Tensor, Tensor]:
        """Round a column at a time, each to its own values plus its shares of the errors so far.

        Gives the codes, and by how much each missed its target: e R over R's diagonal, transposed and in `order`.
        """
        columns, error_feedback = (
            weight.T.contiguous()[self.order],
            self.error_feedback,
        )  # a column becomes its error once rounded
        by_group = [Fit(*its) for its in zip(*(part[..., 0].T.contiguous() for part in fit.parts), strict=True)]
        codes, places = torch.empty_like(columns, dtype=torch.int8), self.order.tolist()
        entries = -columns
        for top in range(0, len(columns), _PANEL):
            bottom = min(top + _PANEL, len(columns))
            panel = close_product(error_feedback[top:bottom, :top], columns[:top], columns[top:bottom])
            for start in range(top, bottom, _STRIP):
                end = start + _STRIP
                strip = panel[start - top : end - top].addmm_(error_feedback[start:end, top:start], columns[top:start])
                for index, target in enumerate(strip, start):
                    its = by_group[places[index] // format.group]
                    target.addmv_(columns[start:index].T, error_feedback[index, start:index])
                    codes[places[index]] = code = format.nearest(target, its)
                    columns[index].sub_(its.values(format.levels(code)))
            entries[top:bottom].add_(panel).add_(columns[top:bottom])
        return codes.T.contiguous(), entries

    def _slopes(self, entries: Tensor) -> Tensor:
        """e H, as (e R) Rᵀ. That is half the work, and the terms do not cancel, so integers are fine enough."""
        entries *= self.importance[self.order, None]
        for top in range(0, len(entries), _PANEL):
            entries[top : top + _PANEL] = close_product(self.error_feedback[top:, top : top + _PANEL].T, entries[top:])
        return entries[self.order.argsort()].T.contiguous()


def working_bytes(values: int) -> int:
    """What rounding a matrix of that many values takes beside it: four copies of a chunk, in fp32."""
    return 16 * min(values, _VALUES_AT_ONCE)


def gptq(weight: Tensor, hessian: Tensor, format: str) -> Blocks:
    """Round `weight` [outputs, inputs] so as to keep its outputs on inputs X with `hessian` = XᵀX."""
    return Compensation(hessian).round(weight, format)


def _fit(weight: Tensor, importance: Tensor, format: Format) -> Fit:
    groups, importance = weight.unflatten(1, (-1, format.group)), importance.view(-1, format.group)
    fits = [format.fit(groups[rows], importance) for rows in row_chunks(weight.shape, weight.device, 1 << 17)]
    joined = [None if parts[0] is None else torch.cat(parts) for parts in zip(*fits, strict=True)]
    return Fit._make(joined)


def _refit(first_slopes: Tensor, levels: Tensor, fit: Fit, hessian: Tensor, format: Format) -> None:
    """With the codes settled, move each group's scale and offset in turn to where the outputs' error is least."""
    changes = first_slopes  # in each column that is done, how its error has changed
    for left in range(0, changes.shape[1], _PANEL):
        right = min(left + _PANEL, changes.shape[1])
        slopes = close_product(changes[:, :left], hessian[left:right, :left].T, first_slopes[:, left:right])
        for start in range(left, right, format.group):
            group, span = start // format.group, slice(start, start + format.group)
            slope = slopes[:, start - left :][:, : format.group].clone()
            change = torch.zeros_like(slope)
            for kind, part in enumerate(fit.parts):
                direction = torch.ones_like(slope) if kind else levels[:, group].contiguous()
                hessian_vector = direction @ hessian[span, span]
                step = (direction * slope).sum(1) / (direction * hessian_vector).sum(1).clamp(min=1e-12)
                factor = None if fit.factors is None else fit.factors[:, start // format.block, kind]
                moved = format.storable(part[:, group, 0] + step, factor)
                step = (moved - part[:, group, 0])[:, None]
                part[:, group, 0] = moved
                slope.addcmul_(hessian_vector, step, value=-1)
                change.addcmul_(direction, step)
            changes[:, span] = -change
            slopes[:, span.stop - left :].addmm_(change, hessian[span, span.stop : right], alpha=-1)
