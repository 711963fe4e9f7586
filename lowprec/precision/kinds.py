"""What lowprec may count on for each of torch's device types. No other code asks for a device's type."""

from dataclasses import dataclass
from typing import Any, Literal

import torch


@dataclass(frozen=True)
class DeviceKind:
    """The defaults suit an accelerator of which nothing is known."""

    interface: Literal["cpu", "cuda", "mps"] | None = None  # which of torch's calls find and describe it
    own_memory: bool = False  # apart from the host's
    triton: bool = False
    flash_attention: bool = False  # on its newer cards
    graphs: bool = False  # whether a run of launches can be recorded and replayed
    linear_algebra: bool = False  # whether torch's Cholesky factors and norms in a wider dtype run on it
    collectives: str | None = None  # torch.distributed's backend, if several ranks can use such devices
    chunk_factor: int = 32  # times a CPU's chunk of work, which is sized for its cache; a GPU pays for each launch
    length_multiple: int = 1  # of the lengths that it is given, where it keeps memory for each shape that it has seen
    pass_tokens: int = 4096  # the most that one pass computes; each pass has a fixed cost, such as packing the weights
    lean_pass_tokens: int = 4096  # the same, where memory matters more
    tree_attention: bool = False  # whether examples that begin alike can share those tokens
    decodes_on_cpu: bool = False  # whether our own decoder, on the CPU beside it, is the default

    @property
    def is_cpu(self) -> bool:
        return self.interface == "cpu"


# `auto` takes the first that is present. torch calls ROCm's devices cuda too.
DEVICE_KINDS = {
    "cuda": DeviceKind(
        "cuda",
        own_memory=True,
        triton=True,
        flash_attention=True,
        graphs=True,
        linear_algebra=True,
        collectives="cpu:gloo,cuda:nccl",
    ),
    "mps": DeviceKind("mps", length_multiple=32, decodes_on_cpu=True),
    "cpu": DeviceKind(
        "cpu",
        linear_algebra=True,
        collectives="gloo",
        chunk_factor=1,
        pass_tokens=1024,
        lean_pass_tokens=576,
        tree_attention=True,
    ),
}
_UNKNOWN = DeviceKind()


def kind_of(device: torch.device) -> DeviceKind:
    return DEVICE_KINDS.get(device.type, _UNKNOWN)


def evened(tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """`tensor` with zeros after it along `dim`, up to its device's `length_multiple`."""
    shape = list(tensor.shape)
    shape[dim] = -shape[dim] % kind_of(tensor.device).length_multiple
    return torch.cat([tensor, tensor.new_zeros(shape)], dim) if shape[dim] else tensor


def runtime_of(device: torch.device | str) -> Any:
    """torch's module for the device's streams and memory, such as `torch.cuda`."""
    return torch.get_device_module(device)
