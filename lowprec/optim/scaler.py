"""Dynamic loss scaling for pure fp16 training, whose fp16 gradients torch's GradScaler refuses."""

import math
from typing import Any

import torch
from torch import Tensor

from lowprec.errors import RunError
from lowprec.kernels.dispatch import require
from lowprec.optim.gradients import clip_factor, gradients, scaled_step, total_norm

_SMALLEST, _LARGEST = 2.0**-4, 2.0**24


class LossScaler:
    """Call `scale(loss).backward()`, then `step(optimizer)`.

    An overflowing step is skipped and halves the scale; `growth_interval` good steps in a row double it.
    """

    def __init__(self, init_scale: float = 2.0**12, growth_interval: int = 200) -> None:
        require(0 < init_scale < math.inf and growth_interval > 0, "init_scale and growth_interval must be positive")
        self.current_scale, self.growth_interval = float(init_scale), growth_interval
        self.skipped_steps = self._good_steps = 0

    def scale(self, loss: Tensor) -> Tensor:
        return loss.float() * self.current_scale

    def step(self, *optimizers: torch.optim.Optimizer, max_norm: float | None = None) -> float | None:
        """Unscale, clip to `max_norm` and step. Returns the gradients' true norm, or None if the step was skipped."""
        norm = total_norm(gradients(optimizers)) / self.current_scale
        if not math.isfinite(norm):
            self.current_scale, self._good_steps = self.current_scale / 2, 0
            self.skipped_steps += 1
            if self.current_scale < _SMALLEST:
                raise RunError("The gradients overflow fp16 at every loss scale. Use bf16 or fp32, or a lower lr.")
            return None
        for optimizer in optimizers:
            scaled_step(optimizer, clip_factor(norm, max_norm) / self.current_scale)
        self._good_steps += 1
        if self._good_steps >= self.growth_interval:
            self.current_scale, self._good_steps = min(2 * self.current_scale, _LARGEST), 0
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.current_scale, "good_steps": self._good_steps, "skipped_steps": self.skipped_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.current_scale, self._good_steps = state["scale"], state["good_steps"]
        self.skipped_steps = state["skipped_steps"]
