"""From each pass's loss to one checked update of the weights."""

import contextlib
import math
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lowprec.distributed.ddp import left_out
from lowprec.distributed.world import SharedError
from lowprec.errors import RunError
from lowprec.kernels.convert import accumulate
from lowprec.kernels.random import Stream, make_key
from lowprec.optim import AdamW, LossScaler
from lowprec.optim.base import RoundingOptimizer
from lowprec.optim.gradients import clip_factor, norm_from, own_squares, scaled_step, total_norm
from lowprec.optim.rows import add_rows
from lowprec.optim.shards import first_element, local
from lowprec.training.optimizers import build_optimizers
from lowprec.training.settings import TrainingConfig


def not_finite(what: str, step: int, dtype: torch.dtype) -> RunError:
    advice = (
        "The model overflows fp16: use dtype=bf16 or fp32, or a lower optimizer.lr"
        if dtype == torch.float16
        else "Try a lower optimizer.lr"
    )
    return SharedError(
        f"The {what} is not finite at step {step}, so the run stopped without saving that step. {advice}."
    )


class Updater:
    """A step is `begin`, then `forward` and `backward` for each pass, then `finish`."""

    def __init__(
        self,
        cfg: TrainingConfig,
        parameters: dict[str, Tensor],
        dtype: torch.dtype,
        replica: DistributedDataParallel | None = None,
        embedding: Tensor | None = None,
        lazy: Collection[Tensor] = (),
    ) -> None:
        """AdamW updates only those rows of the tables in `lazy` that a step has used."""
        self.parameters, self._cfg, self._dtype, self._replica = parameters, cfg, dtype, replica
        self.optimizers, self._embedding = build_optimizers(cfg, parameters.values(), embedding), embedding
        if isinstance(self.optimizers[0], AdamW):
            self.optimizers[0].lazy.update(lazy)
        self._rates = [section.lr for section in (cfg.optimizer, cfg.embedding_optimizer) if section]
        self.scaler = LossScaler() if dtype == torch.float16 else None
        self._step = self._passes = 0
        self._last_pass = True
        self._squares: dict[Tensor, Tensor] = {}  # of each parameter's gradient, taken as soon as that is whole
        self._sums: dict[int, Tensor] = {}
        hook = self._apply_now if cfg.optimizer_in_bwd else self._collect
        self._hooks = [
            p.register_post_accumulate_grad_hook(partial(hook, n)) for n, p in enumerate(parameters.values())
        ]

    def optimizer_of(self, parameter: Tensor) -> torch.optim.Optimizer:
        return self.optimizers[1] if parameter is self._embedding else self.optimizers[0]

    def close(self) -> None:
        """Free the optimizer's state, which the hooks would keep alive."""
        for hook in self._hooks:
            hook.remove()
        for optimizer in self.optimizers:
            optimizer.state.clear()
        self._replica = None

    def begin(self, step: int, lr_factor: float) -> None:
        self._step, self._passes, self._squares = step, 0, {}
        for optimizer, lr in zip(self.optimizers, self._rates, strict=True):
            optimizer.param_groups[0]["lr"] = lr * lr_factor

    def forward(self, model: nn.Module, *arguments: Any, last: bool) -> Any:
        """Replicas exchange their gradients once a step, in the backward pass that follows the `last` forward."""
        if self._replica is None:
            return model(*arguments)
        with contextlib.nullcontext() if last else self._replica.no_sync():
            return self._replica(*arguments)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._passes, self._last_pass = self._passes + 1, last
        if last and self._replica is not None:
            loss = self._with_every_parameter(loss, self._replica)
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def _with_every_parameter(self, loss: Tensor, replica: DistributedDataParallel) -> Tensor:
        """Let the replicas also exchange the gradients of what the last pass did not use, such as an expert."""
        parameters = list(self.parameters.values())
        for number in left_out(parameters, loss):
            if replica.find_unused_parameters:  # it then sends whatever gradient it finds
                parameters[number].grad = self._sums.pop(number, None)
            else:  # it would wait for one
                loss = loss + 0 * parameters[number].flatten()[0]
        return loss

    def _collect(self, number: int, parameter: Any) -> None:
        """Add up the passes' gradients here, since autograd's own 16-bit sum drops small contributions."""
        total, grad = self._sums.pop(number, None), parameter.grad
        if grad.is_sparse and not isinstance(self.optimizer_of(parameter), RoundingOptimizer):
            grad = grad.to_dense()  # few other optimizers take a sparse one
        if total is None:
            total = grad if grad.is_sparse else grad.contiguous()
        else:
            key = make_key(self._cfg.seed + (self._passes << 32), self._step, number, Stream.GRADIENT)
            if grad.is_sparse:
                total = add_rows(total, grad, key)
            else:
                accumulate(local(total), local(grad), key, first_element(parameter))
        parameter.grad = total if self._last_pass else None
        if not self._last_pass:
            self._sums[number] = total
        elif self._replica is None and self.scaler is None:  # it is final, and still in the CPU's cache
            self._squares[parameter] = own_squares(total)

    def _apply_now(self, number: int, parameter: Any) -> None:
        """Update one parameter as soon as its gradient is whole, so that only one gradient exists at a time."""
        optimizer = self.optimizer_of(parameter)
        assert isinstance(optimizer, RoundingOptimizer)
        self._squares[parameter] = own_squares(parameter.grad)  # checked in `finish`, since a read waits for a GPU
        with torch.no_grad():
            optimizer.update([(number, parameter)], optimizer.param_groups[0], 1.0)
        parameter.grad = None

    def check_weights(self) -> None:
        """Before a save. Otherwise only the next step's loss would show that an update overflowed."""
        if not math.isfinite(total_norm([parameter.detach() for parameter in self.parameters.values()])):
            raise not_finite("update", self._step, self._dtype)

    def _finite(self, norm: float) -> float:
        if not math.isfinite(norm):
            raise not_finite("gradient", self._step, self._dtype)
        return norm

    def _gradient_norm(self) -> float:
        used = [parameter for parameter in self.parameters.values() if parameter.grad is not None]
        squares = [self._squares[p] if p in self._squares else own_squares(p.grad) for p in used]  # type: ignore[arg-type]
        return norm_from(squares, used)

    def finish(self) -> float | None:
        """The gradient's norm before clipping, or None if fp16 overflowed and the step was skipped."""
        if self._cfg.optimizer_in_bwd:
            return self._finite(norm_from(list(self._squares.values()), list(self._squares)))
        for number, parameter in enumerate(self.parameters.values()):
            if number in self._sums:  # the last pass did not use it
                parameter.grad = self._sums.pop(number)
        norm: float | None
        if self.scaler:
            try:
                norm = self.scaler.step(*self.optimizers, max_norm=self._cfg.clip_grad_norm)
            except RunError as error:
                raise SharedError(f"Stopped at step {self._step}. {error}") from None
        else:
            norm = self._finite(self._gradient_norm())
            for optimizer in self.optimizers:
                scaled_step(optimizer, clip_factor(norm, self._cfg.clip_grad_norm))
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        return norm
