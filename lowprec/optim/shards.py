"""Treat a plain tensor and a DTensor that FSDP has divided by rows alike."""

import math
from typing import Any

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


def shard_like(tensor: Any, whole: Tensor) -> Tensor:
    """A copy of `whole`, which has as many rows as `tensor`, on `tensor`'s device and divided as it is."""
    if not is_sharded(tensor) or whole.ndim == 0:
        return whole.to(tensor.device, copy=True).contiguous()
    part = whole.narrow(0, first_row(tensor), len(local(tensor))).to(tensor.device, copy=True).contiguous()
    strides = tuple(math.prod(whole.shape[axis + 1 :]) for axis in range(whole.ndim))
    return type(tensor.data).from_local(part, tensor.device_mesh, tensor.placements, shape=whole.shape, stride=strides)
