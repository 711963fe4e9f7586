"""FSDP2 with our reduce-scatter for its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lowprec.distributed.reductions import reduce_pieces, summing_wire


class _ReduceScatter:
    def __init__(self, wire_dtype: torch.dtype) -> None:
        self._dtype = wire_dtype

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        # Error feedback would keep a whole model's residual on every rank, so int8 is made unbiased instead.
        wire = summing_wire(self._dtype, input_tensor, group.size(), stochastic=True)
        reduce_pieces(group, output_tensor, input_tensor.tensor_split(group.size()), op, wire)


def shard(model: nn.Module, blocks: Sequence[nn.Module], device: torch.device, wire_dtype: torch.dtype) -> None:
    """Divide every parameter by rows, to be gathered a block at a time. Gradients are summed, not averaged."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard  # slow to import, and of no use to one process

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in [*reversed(blocks), model]:  # inner ones first
        # The root reshards too, so that outside a forward pass every parameter is a shard.
        unit: Any = fully_shard(module, mesh=mesh, reshard_after_forward=True)
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_custom_reduce_scatter(_ReduceScatter(wire_dtype))
