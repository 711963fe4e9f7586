"""Treat a plain tensor and a DTensor that FSDP has divided by rows alike."""

import math
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # without importing DTensor, which takes a second


def local(tensor: Any) -> Tensor:
    """This rank's part, sharing memory with `tensor`."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def first_row(tensor: Any) -> int:
    """Where this rank's rows start in the whole tensor."""
    if not is_sharded(tensor):
        return 0
    start, rows = 0, len(tensor)
    for axis, placement in enumerate(tensor.placements):
        if placement.is_shard(0):
            each = -(-rows // tensor.device_mesh.size(axis))
            skipped = min(rows, each * tensor.device_mesh.get_local_rank(axis))
            start, rows = start + skipped, min(each, rows - skipped)
        elif not placement.is_replicate():
            raise ValueError(f"lowprec works on tensors sharded by rows, as FSDP does it, not on {placement}")
    return start


def first_element(tensor: Tensor) -> int:
    return first_row(tensor) * math.prod(tensor.shape[1:])


def shard_like(tensor: Any, value: Tensor, device: torch.device | None = None) -> Tensor:
    """`value`, which has as many rows as `tensor`, divided as that is and on its device, or on `device`."""
    device = device or tensor.device
    if not is_sharded(tensor):
        return value.to(device).contiguous()
    part = value.narrow(0, first_row(tensor), len(local(tensor)))
    return from_rows(tensor, part.to(device, copy=True).contiguous())


def from_rows(tensor: Any, part: Tensor) -> Tensor:
    """A tensor with as many rows as the sharded `tensor`, of which this rank holds `part`."""
    shape = torch.Size((len(tensor), *part.shape[1:]))
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return type(tensor.data).from_local(part, tensor.device_mesh, tensor.placements, shape=shape, stride=strides)


def whole(tensor: Any) -> Tensor:
    """All of `tensor`, detached and on the CPU. Every rank must ask for a sharded one together."""
    return (tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()).cpu()
