"""Linear layers that share an input, with or without adapters, as one product forward and one backward."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lowprec.kernels import low_rank
from lowprec.kernels.dispatch import library_for
from lowprec.kernels.joint import MOST_PARTS, PANEL, JointWeights
from lowprec.kernels.matmul import FEW_ROWS, goes_to_onednn, stored_shape
from lowprec.nn.int8 import Int8
from lowprec.nn.matrix import Matrix


class Projection(NamedTuple):
    """`x @ matrix.T + bias + scale * x @ down.T @ up.T`"""

    matrix: Matrix
    bias: Tensor | None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 0.0

    @property
    def kind(self) -> tuple[Any, ...]:
        """What those of one product have in common."""
        is_trained = self.matrix.trained is not None and self.matrix.trained.requires_grad
        return is_trained, self.down is not None and len(self.down), self.scale, self.matrix.int8[:2]

    def takes(self, x: Tensor) -> bool:
        weight, format = self.matrix.data, self.matrix.format
        dense = [part for part in (None if format else weight, self.bias, self.down, self.up) if part is not None]
        if not all(_is_plain(part) and part.dtype == x.dtype for part in dense) or not _is_plain(weight):
            return False
        fits = weight.ndim == 2 and len(weight) % PANEL == 0 and stored_shape(weight, format)[1] == x.shape[-1]
        fits = fits and self.matrix.latent is None and (self.bias is None or self.bias.shape == weight.shape[:1])
        if self.down is None or self.up is None:
            return fits and format is None
        is_frozen = not weight.requires_grad and not (self.bias is not None and self.bias.requires_grad)
        rank = len(self.down)
        fits = fits and self.down.shape == (rank, x.shape[-1]) and self.up.shape == (len(weight), rank)
        return fits and is_frozen and low_rank.has_kernel(x, self.down) and rank % low_rank.RANK_UNIT == 0


def _is_plain(x: Tensor) -> bool:
    """Whether the kernels can read it by its address."""
    return type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.is_contiguous()


def can_join(projections: Sequence[Projection], x: Tensor) -> bool:
    if torch.is_autocast_enabled("cpu") or len(projections) > MOST_PARTS:
        return False
    if not (_is_plain(x) and x.element_size() == 2 and library_for(x) and x.numel() > FEW_ROWS * x.shape[-1]):
        return False
    first = projections[0]
    if goes_to_onednn(x.numel() // x.shape[-1], x.dtype, first.matrix.data.dtype, int8=first.matrix.int8.forward):
        return False
    kind = first.kind
    return all(projection.kind == kind and projection.takes(x) for projection in projections)


def project_jointly(projections: Sequence[Projection], x: Tensor) -> Sequence[Tensor]:
    """Each one's result, if `can_join` allows it."""
    matrices, biases, downs, ups, scales = zip(*projections, strict=True)
    weights, int8 = [matrix.data for matrix in matrices], matrices[0].int8
    joint = JointWeights(weights, [matrix.format for matrix in matrices])
    if downs[0] is None:
        return _Joint.apply(x, joint, int8, *weights, *biases)
    return _JointAdapted.apply(x, joint, int8, biases, scales[0], *downs, *ups)


class _Joint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, joint: JointWeights, int8: Int8, *parameters: Tensor) -> tuple[Tensor, ...]:
        count = len(joint.weights)
        ctx.save_for_backward(x if ctx.needs_input_grad[3] else None, *parameters[:count])
        ctx.int8 = int8
        return tuple(joint.project(x, parameters[count:], int8.forward, int8.packed(joint, backward=False)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), count, wants = ctx.saved_tensors, len(grads), ctx.needs_input_grad
        grads = tuple(grad.contiguous() for grad in grads)
        for_x: Any = None
        for_weights: Sequence[Tensor | None] = [None] * count
        if torch.is_grad_enabled():  # a gradient of the gradient is wanted, which only the single products have
            if wants[0]:
                for_x = sum(Matrix(weight.T).project(grad) for weight, grad in zip(weights, grads, strict=True))
            if wants[3]:
                for_weights = [Matrix(x.flatten(0, -2).T).project(grad.flatten(0, -2).T) for grad in grads]
        else:
            joint = JointWeights(weights, [None] * count)
            if wants[0]:
                for_x = joint.input_gradient(grads, ctx.int8.backward, ctx.int8.packed(joint, backward=True))
            if wants[3]:
                for_weights = joint.weight_gradients(grads, x, ctx.int8.backward)
        pairs = zip(grads, wants[3 + count :], strict=True)
        for_biases = [grad.flatten(0, -2).sum(0) if is_wanted else None for grad, is_wanted in pairs]
        return for_x, None, None, *for_weights, *for_biases


class _JointAdapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, joint: JointWeights, int8: Int8, biases: Sequence[Tensor], scale: float, *factors: Tensor
    ) -> tuple[Tensor, ...]:
        count = len(joint.weights)
        downs, ups = torch.cat(factors[:count]), factors[count:]
        low = low_rank.narrow(x, downs, 0, scale)
        ctx.save_for_backward(x, low, downs, *ups, *joint.weights)
        ctx.formats, ctx.int8, ctx.scale = joint.formats, int8, scale
        return tuple(joint.project(x, biases, int8.forward, int8.packed(joint, backward=False), low, ups))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, low, downs, *saved), count = ctx.saved_tensors, len(grads)
        grads, for_low, for_ups = tuple(grad.contiguous() for grad in grads), torch.empty_like(low), []
        for grad, up, own, for_own in zip(
            grads, saved[:count], low.chunk(count, 1), for_low.chunk(count, 1), strict=True
        ):
            low_rank.narrow(grad, up, 1, ctx.scale, for_own)
            for_ups.append(low_rank.outer(grad, own, up, 1))
        for_x = None
        if ctx.needs_input_grad[0]:
            joint = JointWeights(saved[count:], ctx.formats)
            panels = ctx.int8.packed(joint, backward=True)
            for_x = joint.input_gradient(grads, ctx.int8.backward, panels, for_low, downs)
        return for_x, None, None, None, None, *low_rank.outer(x, for_low, downs, 0).chunk(count), *for_ups


class _Offer(NamedTuple):
    input: Tensor
    version: int
    outputs: dict[nn.Module, Tensor]


_OFFER: contextvars.ContextVar[_Offer | None] = contextvars.ContextVar("offer", default=None)


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


@contextlib.contextmanager
def offering(layers: Sequence[nn.Module], x: Tensor, outputs: Sequence[Tensor]) -> Iterator[None]:
    """For stock code that calls the layers one by one: within this, each finds its output for `x` ready."""
    previous = _OFFER.set(_Offer(x, _version(x), dict(zip(layers, outputs, strict=True))))
    try:
        yield
    finally:
        _OFFER.reset(previous)


def precomputed(layer: nn.Module, x: Tensor) -> Tensor | None:
    if torch.compiler.is_compiling() or (offer := _OFFER.get()) is None:
        return None
    return offer.outputs.pop(layer, None) if x is offer.input and _version(x) == offer.version else None
