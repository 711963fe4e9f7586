"""What every graph operation asks of its features."""

import torch
from torch import Tensor

from lowprec.kernels.cpu.library import DTYPE_CODES
from lowprec.kernels.dispatch import require, require_alike


def alike(what: str, *features: Tensor) -> list[Tensor]:
    """The features in one dtype: autocast's if it is on, which spares float64 as torch's does, else their own."""
    for x in features:
        require(isinstance(x, Tensor), f"{what} needs a tensor of features, not {type(x).__name__}")
        fits = (x.dtype in DTYPE_CODES or x.dtype == torch.float64) and x.ndim > 0
        require(fits, f"{what} needs rows of floating-point features, not {tuple(x.shape)} {x.dtype}")
    kind = features[0].device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        features = tuple(x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(kind)) for x in features)
    require_alike(what, *features)
    return list(features)


def choose(name: str, value: str, choices: tuple[str, ...]) -> None:
    require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")
