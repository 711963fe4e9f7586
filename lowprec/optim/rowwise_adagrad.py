"""Adagrad with one number of state for each row."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowprec.kernels.dispatch import require
from lowprec.kernels.random import make_key
from lowprec.kernels.sparse import check_settings, rowwise_adagrad
from lowprec.optim.base import Group, Numbered, RoundingOptimizer
from lowprec.optim.shards import first_row, is_sharded, local, shard_like


class RowwiseAdagrad(RoundingOptimizer):
    """For each row with gradient g, dense or sparse: `sum += mean(g²);  row -= lr · g / (sqrt(sum) + eps)`.

    Rows lie along the first axis. `rounding` is `stochastic` or `nearest`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        *,
        rounding: str = "stochastic",
        seed: int | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "rounding": rounding}, seed)

    def check_group(self, group: Group) -> None:
        check_settings(group["lr"], group["eps"], group["rounding"])

    def update(self, parameters: Numbered, group: Group, grad_scale: float) -> None:
        for number, parameter in parameters:
            self._update(parameter, group, number, grad_scale)

    def _update(self, parameter: Tensor, group: Group, number: int, grad_scale: float) -> None:
        assert parameter.grad is not None
        state = self.state[parameter]
        if not state:
            zeros = torch.zeros(parameter.shape[:1].numel(), dtype=torch.float32)
            state.update(step=0, sum=shard_like(parameter, zeros))
        stored, grad, rows = local(parameter), local(parameter.grad), None
        shape = (stored.shape[:1].numel(), math.prod(stored.shape[1:]))
        if grad.is_sparse and grad.sparse_dim() == 1:
            grad = grad.float().coalesce()  # in fp32, since a frequent row's 16-bit sum stalls
            rows, grad = grad.indices()[0], grad.values()
        elif grad.layout != torch.strided:
            grad = grad.float().to_dense()
        weight, step = stored.contiguous(), state["step"] + 1
        rowwise_adagrad(
            weight.view(shape),
            local(state["sum"]),
            grad.reshape(shape[0] if rows is None else len(rows), shape[1]),
            rows,
            None,
            None,
            group["rounding"] == "stochastic",
            make_key(group["seed"], step, number),
            first_row(parameter),
            float(group["lr"]),
            float(group["eps"]),
            float(grad_scale),
        )
        state["step"] = step
        if weight is not stored:
            stored.copy_(weight)

    def adopt(self, parameter: Tensor, group: Group, saved: dict[str, Any]) -> dict[str, Any]:
        total, rows = saved["sum"].to(torch.float32, copy=True), parameter.shape[:1].numel()
        require(
            total.shape == (rows,), f"The saved sum is {tuple(total.shape)}, not one number for each of {rows} rows"
        )
        return {"step": int(saved["step"]), "sum": total if is_sharded(total) else shard_like(parameter, total)}
