"""The output projection and a loss for each token together, so that fp32 logits exist only a chunk at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowprec.kernels.dispatch import require, wide
from lowprec.kernels.layers import cross_entropy, soft_cap
from lowprec.kernels.matmul import matmul
from lowprec.kernels.memory import empty
from lowprec.nn.divergence import kl_divergence
from lowprec.nn.matrix import Matrix
from lowprec.precision.kinds import kind_of
from lowprec.quant.blocks import row_chunks

CHUNK_LOGITS = 1 << 24
SLICE_LOGITS = 1 << 20
_MOST_CHUNK_FACTOR = 4  # a GPU takes larger chunks, but logits are too large for its usual factor
_SLICE_MULTIPLE = 64  # a slice of the vocabulary is whole tiles of the matmul
_CACHED_LOGITS = 1 << 17  # the divergence goes over its logits several times, so it takes what a cache holds
_LEAST_LOG_CHANCE = -64  # below it, exp gives subnormals, which are slow
# A softmax's gradient lies in [-1, 1] and is mostly tiny. It is kept this many times larger, clear of fp16's underflow.
_HEADROOM = 2.0**14
# From some rows' uncapped logits to their losses. A tensor, if given, receives their gradient times _HEADROOM.
_Score = Callable[[Tensor, slice, Tensor | None], Tensor]
# Gives another model's logits for some rows.
Expected = Callable[[slice], Tensor]


def logit_budgets(device: torch.device) -> tuple[int, int]:
    """The most fp32 logits at once: for some rows' whole vocabulary, and for all rows' slice of it."""
    factor = kind_of(device).chunk_factor
    return CHUNK_LOGITS * min(_MOST_CHUNK_FACTOR, factor), SLICE_LOGITS * factor


def _runs(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def _cap_slope(capped: Tensor, cap: float) -> Tensor | int:
    """The derivative of the soft cap, from its result."""
    return 1 - (capped / cap).square() if cap else 1


@dataclass(frozen=True)
class RowChanges:
    """What training has added to a few rows of a frozen output layer."""

    ids: Tensor
    values: Tensor  # [ids, width], in fp32 and differentiable

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.to(self.values.dtype) @ self.values.T

    def within(self, part: slice) -> Tensor:
        return (self.ids >= part.start) & (self.ids < part.stop)


@dataclass(frozen=True)
class Head:
    """A model's output layer. Logits are `soft_cap((hidden @ matrix.T + bias) * scale, cap)`."""

    matrix: Matrix
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float = 0.0
    changes: RowChanges | None = None

    def at_temperature(self, temperature: float) -> "Head":
        """The head whose logits are this one's divided by `temperature`."""
        return replace(self, scale=self.scale / temperature, cap=self.cap / temperature)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """The fp32 logits of `hidden` [tokens, width]."""
        return soft_cap(self._uncapped(hidden), self.cap)

    def cross_entropies(self, hidden: Tensor, labels: Tensor, recompute: bool = False) -> Tensor:
        """Each row's cross-entropy, in fp32. `recompute` keeps nothing as large as many logits."""
        chunk_logits, _ = logit_budgets(hidden.device)
        if recompute and len(hidden) * len(self.matrix.data) > chunk_logits:
            return _RecomputedLosses.apply(hidden, self.matrix.trained, self.bias, self._added(hidden), self, labels)

        def score(logits: Tensor, rows: slice, slope: Tensor | None) -> Tensor:
            return cross_entropy(logits, labels[rows], self.cap, slope, _HEADROOM)

        return self._losses(hidden, score)

    def divergences(self, hidden: Tensor, expected: Expected) -> Tensor:
        """Each row's KL(expected ‖ this), in fp32."""

        def score(logits: Tensor, rows: slice, slope: Tensor | None) -> Tensor:
            losses, wanted = logits.new_empty(len(logits)), expected(rows)
            for part in row_chunks(logits.shape, logits.device, _CACHED_LOGITS):
                capped = soft_cap(logits[part], self.cap)
                if slope is None:
                    losses[part] = kl_divergence(wanted[part], capped)
                else:
                    bend = _cap_slope(capped, self.cap)
                    losses[part] = kl_divergence(wanted[part], capped, slope=capped)  # the logits are spent by then
                    slope[part] = capped.mul_(bend * _HEADROOM)
            return losses

        return self._losses(hidden, score)

    def _losses(self, hidden: Tensor, score: _Score) -> Tensor:
        inputs = (hidden, self.matrix.trained, self.bias, self._added(hidden))
        return _Losses.apply(*inputs, self, score, torch.is_grad_enabled())

    def _added(self, hidden: Tensor) -> Tensor | None:
        """What `changes` add to their tokens' logits. The losses take it only to hand autograd its gradient."""
        return None if self.changes is None else self.changes.logits(hidden)

    def _uncapped(self, hidden: Tensor) -> Tensor:
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        bias = None if self.bias is None else self.bias.to(dtype) * self.scale
        matrix, panels = self.matrix, self.matrix.panels(backward=False)
        logits = matmul(hidden, matrix.data, bias, matrix.format, dtype, self.scale, matrix.int8.forward, panels)
        if self.changes is not None:
            logits.index_add_(1, self.changes.ids, self.changes.logits(hidden), alpha=self.scale)
        return logits

    def _row_chunks(self, hidden: Tensor) -> Iterator[slice]:
        """Rows whose logits fit the budget. The chunks are even, since each pays for packing the whole weight."""
        chunk_logits, _ = logit_budgets(hidden.device)
        chunks = max(1, math.ceil(len(hidden) * len(self.matrix.data) / chunk_logits))
        return _runs(len(hidden), max(1, math.ceil(len(hidden) / chunks)))

    def _slices(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The logits, a part of the vocabulary at a time."""
        _, slice_logits = logit_budgets(hidden.device)
        size = max(1, slice_logits // len(hidden) // _SLICE_MULTIPLE) * _SLICE_MULTIPLE
        for part in _runs(len(self.matrix.data), size):
            matrix = Matrix(self.matrix.data[part], self.matrix.format, int8=self.matrix.int8._replace(panels=None))
            bias = None if self.bias is None else self.bias[part]
            if changes := self.changes:
                inside = changes.within(part)
                changes = RowChanges(changes.ids[inside] - part.start, changes.values[inside])
            yield part, replace(self, matrix=matrix, bias=bias, changes=changes).logits(hidden)


@dataclass(frozen=True)
class StockHead:
    """Stands for an output layer that cannot run apart from its model. It has `Head`'s methods, and takes logits."""

    temperature: float = 1.0

    def at_temperature(self, temperature: float) -> "StockHead":
        """The head whose logits are this one's divided by `temperature`."""
        return StockHead(self.temperature * temperature)

    def logits(self, stock: Tensor) -> Tensor:
        """The model's own logits, in fp32."""
        return wide(stock) if self.temperature == 1 else wide(stock) / self.temperature

    def cross_entropies(self, stock: Tensor, labels: Tensor, recompute: bool = False) -> Tensor:
        """Each row's cross-entropy, in fp32."""
        return F.cross_entropy(self.logits(stock), labels, reduction="none")

    def divergences(self, stock: Tensor, expected: Expected) -> Tensor:
        """Each row's KL(expected ‖ this), in fp32."""
        return kl_divergence(expected(slice(None)), self.logits(stock))


def _split_gradient(grad: Tensor) -> tuple[float, Tensor | None]:
    """The rows' gradient as a common factor and each row's share of it, [rows, 1] in [-1, 1].

    A sum of the losses gives every row the same, which needs no shares: the matmuls apply one factor for free.
    """
    low, high = torch.stack(grad.aminmax()).tolist() if len(grad) else (0.0, 0.0)
    if low == high:
        return high, None
    largest = max(-low, high)
    return largest, grad[:, None] / largest


def _weighted(rows: Tensor, shares: Tensor | None) -> Tensor:
    return rows if shares is None else (rows * shares).to(rows.dtype)


class _Losses(torch.autograd.Function):
    """Goes through the rows in chunks, and keeps the logits' gradient in the model's dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        added: Tensor | None,
        head: Head,
        score: _Score,
        train: bool,
    ) -> Tensor:
        slopes = empty(hidden, (len(hidden), len(head.matrix.data))) if train else None
        losses = hidden.new_empty(len(hidden), dtype=torch.promote_types(hidden.dtype, torch.float32))
        for rows in head._row_chunks(hidden):
            losses[rows] = score(head._uncapped(hidden[rows]), rows, None if slopes is None else slopes[rows])
        ctx.save_for_backward(hidden, head.matrix.data, slopes)
        ctx.format, ctx.scale, ctx.changed = head.matrix.format, head.scale, head.changes and head.changes.ids
        ctx.int8, ctx.panels = head.matrix.int8.backward, head.matrix.panels(backward=True) if train else None
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, slopes = ctx.saved_tensors
        wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        common, shares = _split_gradient(grad)
        alpha = common * ctx.scale / _HEADROOM
        for_hidden = for_weight = for_bias = None
        # The shares go onto the narrow side of each product, which spares a pass over all the slopes.
        if wants_hidden and shares is None:
            for_hidden = matmul(slopes, weight.T, None, ctx.format, None, alpha, ctx.int8, ctx.panels)
        elif wants_hidden:
            unweighted = matmul(slopes, weight.T, None, ctx.format, grad.dtype, alpha, ctx.int8, ctx.panels)
            for_hidden = _weighted(unweighted, shares)
        if wants_weight:
            for_weight = matmul(slopes.T, _weighted(hidden, shares).T, None, None, None, alpha, ctx.int8)
        if wants_bias:
            for_bias = (_weighted(slopes, shares).sum(0, dtype=grad.dtype) * alpha).to(slopes.dtype)
        for_added = None if ctx.changed is None else _weighted(wide(slopes[:, ctx.changed]), shares) * alpha
        return for_hidden, for_weight, for_bias, for_added, None, None, None


class _RecomputedLosses(torch.autograd.Function):
    """Goes through the vocabulary in slices, and through it again for the gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        added: Tensor | None,
        head: Head,
        labels: Tensor,
    ) -> Tensor:
        size = len(head.matrix.data)
        require(bool(((labels >= 0) & (labels < size)).all()), f"A label lies outside the {size} classes")
        log_mass = wide(hidden.new_full(labels.shape, -torch.inf))
        label_logits = wide(hidden.new_zeros(labels.shape))
        for part, logits in head._slices(hidden):
            places, inside = _places(labels, part, logits)
            label_logits += (logits.gather(1, places) * inside)[:, 0]
            log_mass = log_mass.logaddexp(logits.logsumexp(1))
        ctx.save_for_backward(hidden, labels, log_mass)
        ctx.head = head
        return log_mass - label_logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, labels, log_mass = ctx.saved_tensors
        _, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        head: Head = ctx.head
        weight, int8 = head.matrix.data, head.matrix.int8.backward
        common, shares = _split_gradient(grad)
        alpha = common * head.scale / _HEADROOM
        for_hidden = None
        for_weight = empty(hidden, (len(weight), hidden.shape[1])) if wants_weight else None
        for_bias = hidden.new_empty(len(weight)) if wants_bias else None
        for_added = log_mass.new_empty(len(hidden), len(head.changes.ids)) if head.changes else None
        for part, logits in head._slices(hidden):
            bend = _cap_slope(logits, head.cap)
            places, inside = _places(labels, part, logits)
            chances = logits.sub_(log_mass[:, None]).clamp_(min=_LEAST_LOG_CHANCE).exp_()
            slope = chances.scatter_add_(1, places, -inside).mul_(bend * _HEADROOM)
            slope = _weighted(slope, shares).to(hidden.dtype)
            for_hidden = matmul(slope, weight[part].T, for_hidden, head.matrix.format, log_mass.dtype, alpha, int8)
            if for_weight is not None:
                for_weight[part] = matmul(slope.T, hidden.T, None, None, None, alpha, int8)
            if for_bias is not None:
                for_bias[part] = slope.sum(0, dtype=log_mass.dtype) * alpha
            if for_added is not None and head.changes:
                inside = head.changes.within(part)
                for_added[:, inside] = wide(slope[:, head.changes.ids[inside] - part.start]) * alpha
        return for_hidden, for_weight, for_bias, for_added, None, None


def _places(labels: Tensor, part: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each label's column in a slice of the logits, and 1 where it really lies there."""
    columns = labels[:, None] - part.start
    places = columns.clamp(0, logits.shape[1] - 1)
    return places, (places == columns).to(logits.dtype)
