"""The two failures that reach a user as one short message instead of a traceback."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory")  # torch's, on a GPU and on a CPU


class ConfigError(ValueError):
    """A mistake in the user's input. The message gives the cause and the remedy; `tune` exits with 2."""


class RunError(RuntimeError):
    """A foreseen failure during a run, such as a full disk or a NaN loss; `tune` exits with 1."""


class OpenAgain(ConfigError):
    """A model's downloaded weights show that it was opened wrongly. Nothing is written yet, so a run starts over."""


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's error has a class of its own, so torch's go by their text."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))


def require_finite(owner: object, name: str, tensor: "Tensor") -> "Tensor":
    """A vector may hold infinity, as a bound or a mask."""
    if not tensor.is_floating_point() or tensor.sum().isfinite():  # the quick test, which large values can also fail
        return tensor
    if tensor.isnan().any() or (tensor.ndim > 1 and tensor.isinf().any()):
        raise ConfigError(
            f"{owner} is damaged: {name} holds NaN or infinity. Download it again, or use an earlier checkpoint."
        )
    return tensor
