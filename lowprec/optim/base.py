"""What lowprec's optimizers share: a saved seed, state that loads uncast, and a step of chosen parameters."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowprec.kernels.random import draw_seed

Group = dict[str, Any]
Numbered = Sequence[tuple[int, Tensor]]  # the number keys a parameter's random bits


class RoundingOptimizer(torch.optim.Optimizer):
    def __init__(self, params: ParamsT, defaults: Group, seed: int | None) -> None:
        if seed is None:
            drawn = [draw_seed()]
            if dist.is_available() and dist.is_initialized():  # replicas must round alike, or they drift apart
                dist.broadcast_object_list(drawn)
            seed = drawn[0]
        super().__init__(params, {**defaults, "seed": seed})

    def check_group(self, group: Group) -> None:
        """Raise ValueError for settings that make no sense."""
        raise NotImplementedError

    def update(self, parameters: Numbered, group: Group, grad_scale: float) -> None:
        """Apply the gradients of some of a group's parameters, times `grad_scale`."""
        raise NotImplementedError

    def adopt(self, parameter: Tensor, group: Group, saved: dict[str, Any]) -> dict[str, Any]:
        """The state for `parameter`, copied from a `state_dict`'s."""
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        self.check_group(self.defaults | param_group)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None, *, grad_scale: float = 1.0) -> Any:
        """`grad_scale` multiplies the gradients in fp32, so clipping or unscaling needs no second rounding."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            numbers = itertools.count()
            for group in self.param_groups:
                numbered = [(next(numbers), parameter) for parameter in group["params"]]
                self.update([pair for pair in numbered if pair[1].grad is not None], group, grad_scale)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, which would however cast the state to each parameter's dtype."""
        if len(state_dict["param_groups"]) != len(self.param_groups):
            raise ValueError("The state_dict has a different number of parameter groups")
        pairs = zip(self.param_groups, state_dict["param_groups"], strict=True)
        groups = [{key: own[key] for key in self.defaults if key in own} | saved for own, saved in pairs]
        state = {}
        for own, group in zip(self.param_groups, groups, strict=True):
            self.check_group(group)
            for parameter, index in zip(own["params"], group["params"], strict=False):  # torch compares the lengths
                if saved := state_dict["state"].get(index):
                    state[parameter] = self.adopt(parameter, group, saved)
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state.update(state)
