"""The gradients' norm, and a step with their scale folded in."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from lowprec.kernels.convert import sum_squares
from lowprec.optim.base import RoundingOptimizer
from lowprec.optim.shards import is_sharded, local


def gradients(optimizers: Iterable[torch.optim.Optimizer]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [parameter.grad for group in groups for parameter in group["params"] if parameter.grad is not None]


def total_norm(grads: list[Tensor]) -> float:
    """The L2 norm of all of `grads`, over every shard. It is not finite if any element is not."""
    return norm_from([own_squares(grad) for grad in grads], grads)


def own_squares(grad: Tensor) -> Tensor:
    """The sum of squares of this rank's part, left on its device."""
    return sum_squares(grad.coalesce().values() if grad.is_sparse else local(grad))


def norm_from(squares: list[Tensor], tensors: list[Tensor]) -> float:
    """From the `own_squares` of each of `tensors`, or of its gradient, in one read."""
    if not squares:
        return 0.0
    parts = torch.stack([part.to(squares[0].device) for part in squares])
    if sharded := [index for index, tensor in enumerate(tensors) if is_sharded(tensor)]:
        shares, first = parts[sharded], tensors[sharded[0]]
        for axis, placement in enumerate(first.placements):  # type: ignore[attr-defined]
            if placement.is_shard():
                dist.all_reduce(shares, group=first.device_mesh.get_group(axis))  # type: ignore[attr-defined]
        parts[sharded] = shares
    return math.sqrt(sum(parts.tolist()))


def clip_factor(norm: float, max_norm: float | None) -> float:
    return 1.0 if max_norm is None else min(1.0, max_norm / (norm + 1e-6))


def scaled_step(optimizer: torch.optim.Optimizer, grad_scale: float) -> None:
    """Step on the gradients times `grad_scale`, which only lowprec's optimizers can apply without rounding them."""
    if isinstance(optimizer, RoundingOptimizer):
        optimizer.step(grad_scale=grad_scale)
        return
    if grad_scale != 1:
        for grad in gradients([optimizer]):
            grad.mul_(grad_scale)
    optimizer.step()
