"""AdamW for 16-bit weights."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowprec.kernels.adamw import update
from lowprec.kernels.adamw_state import Numbers, Slot, compress_moment, scale_shape
from lowprec.kernels.dispatch import require
from lowprec.kernels.random import make_key
from lowprec.optim.base import Group, Numbered, RoundingOptimizer
from lowprec.optim.rows import touched_rows
from lowprec.optim.shards import first_element, is_sharded, local, shard_like

ROUNDINGS = ("stochastic", "kahan", "nearest")
_MOMENTS = ("exp_avg", "exp_avg_sq")  # torch's names
_STATE = (*_MOMENTS, "exp_avg_scale", "exp_avg_sq_scale", "carry")  # in the kernel's order


def check_settings(settings: Group) -> None:
    for name in ("lr", "eps", "weight_decay"):
        require(0 <= settings[name] < float("inf"), f"{name} must be a finite number, at least 0, not {settings[name]}")
    betas = settings["betas"]
    require(
        len(betas) == 2 and all(0 <= beta < 1 for beta in betas), f"betas must be two numbers in [0, 1), not {betas}"
    )
    require(
        settings["rounding"] in ROUNDINGS,
        f"rounding must be one of {', '.join(ROUNDINGS)}, not {settings['rounding']!r}",
    )
    require(
        settings["state_bits"] in (None, 8, 16, 32), f"state_bits must be 8, 16 or 32, not {settings['state_bits']}"
    )


def state_layout(
    shape: torch.Size, dtype: torch.dtype, settings: Group
) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """The dtype and shape of each state tensor of one parameter."""
    narrow = dtype.itemsize == 2
    bits = settings["state_bits"] or (16 if narrow else 32)
    layout: dict[str, tuple[torch.dtype, tuple[int, ...]]]
    if bits == 8 and len(shape) >= 2:  # vectors are small, and sharding would cut their blocks
        layout = {"exp_avg": (torch.int8, shape), "exp_avg_sq": (torch.uint8, shape)}
        layout |= {f"{name}_scale": (torch.float32, scale_shape(shape)) for name in _MOMENTS}
    else:  # never fp16, in which squared gradients underflow
        layout = dict.fromkeys(_MOMENTS, (torch.float32 if bits == 32 else torch.bfloat16, shape))
    if settings["rounding"] == "kahan" and narrow:
        layout["carry"] = (torch.bfloat16, shape)
    return layout


class AdamW(RoundingOptimizer):
    """`torch.optim.AdamW` that keeps updates smaller than a 16-bit weight's last place.

    `rounding` is `stochastic`, `kahan` (two more bytes a parameter) or `nearest` (which loses them).
    `state_bits` is 8, 16 or 32; by default 32 for fp32 parameters and 16 otherwise.

    A table with a sparse gradient, or in the set `lazy`, is updated lazily, as by torch's SparseAdam: a row whose
    gradient is zero keeps its weights and moments, and costs nothing.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        rounding: str = "stochastic",
        state_bits: int | None = None,
        seed: int | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"rounding": rounding, "state_bits": state_bits}, seed)
        self.lazy: set[Tensor] = set()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"lazy": self.lazy}

    def check_group(self, group: Group) -> None:
        check_settings(group)
        require(not group.get("amsgrad") and not group.get("maximize"), "lowprec's AdamW has no amsgrad or maximize")

    def _fresh_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        state: dict[str, Any] = {"step": 0}
        for name, (dtype, shape) in state_layout(parameter.shape, parameter.dtype, group).items():
            state[name] = shard_like(parameter, torch.zeros((), dtype=dtype, device=parameter.device).expand(shape))
        return state

    def _slot(self, parameter: Tensor, group: Group, number: int) -> tuple[Slot, Tensor | None]:
        """What the kernel updates. For a lazy update that is a copy of some rows, which come with it."""
        grad = parameter.grad
        if grad is None or not parameter.is_floating_point():
            raise RuntimeError("AdamW needs a real gradient")
        state = self.state[parameter]
        if not state:
            state.update(self._fresh_state(parameter, group))
        grad, stored, rows = local(grad), self._stored(parameter), None
        if grad.is_sparse or parameter in self.lazy:
            rows, grad = touched_rows(grad)
            stored = [None if tensor is None else tensor.index_select(0, rows) for tensor in stored]
        key = make_key(group["seed"], state["step"] + 1, number)
        return Slot._make((stored[0].contiguous(), grad.contiguous(), *stored[1:], key, first_element(parameter))), rows

    def _stored(self, parameter: Tensor) -> list[Any]:
        """This rank's part of the weight, then of each state tensor, or None."""
        return [local(parameter), *(local(self.state[parameter].get(name)) for name in _STATE)]

    def _store(self, parameter: Tensor, slot: Slot, rows: Tensor | None) -> None:
        """Put back whatever `_slot` copied."""
        if rows is not None:
            for whole, part in zip(self._stored(parameter), (slot.weight, *slot[2:7]), strict=True):
                if whole is not None:
                    whole.index_copy_(0, rows, part)
        elif slot.weight is not local(parameter):
            local(parameter).copy_(slot.weight)

    def update(self, parameters: Numbered, group: Group, grad_scale: float) -> None:
        by_step: dict[int, list[tuple[Tensor, Slot, Tensor | None]]] = {}
        for number, parameter in parameters:
            slot, rows = self._slot(parameter, group, number)
            by_step.setdefault(self.state[parameter]["step"] + 1, []).append((parameter, slot, rows))
        for step, members in by_step.items():
            numbers = Numbers.at(step, group["lr"], group["betas"], group["eps"], group["weight_decay"], grad_scale)
            update([slot for _, slot, _ in members], group["rounding"] != "nearest", numbers)
            for parameter, slot, rows in members:
                self.state[parameter]["step"] = step
                self._store(parameter, slot, rows)

    def adopt(self, parameter: Tensor, group: Group, saved: dict[str, Any]) -> dict[str, Any]:
        saved = dict(saved)
        state: dict[str, Any] = {"step": int(saved["step"])}
        for name, (dtype, shape) in state_layout(parameter.shape, parameter.dtype, group).items():
            value = saved.get(name, torch.zeros(()).expand(shape))  # torch's has no carry
            require(value.shape == shape, f"The saved {name} is {tuple(value.shape)}, not {tuple(shape)}")
            if value.is_floating_point() and not dtype.is_floating_point:  # torch's moments, to be kept in 8 bits
                value, saved[f"{name}_scale"] = compress_moment(value.float(), dtype)
            value = value.to(dtype, copy=True)
            state[name] = value if is_sharded(value) else shard_like(parameter, value)
        return state
