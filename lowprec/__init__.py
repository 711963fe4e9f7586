"""Fine-tune, quantize and run language models in 16 bits and below.

Names are exported lazily, so that `tune --help`, `ls` and `cat` never import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lowprec.errors import ConfigError, RunError

if TYPE_CHECKING:
    from lowprec.cli.runner import run
    from lowprec.decoding.model import load
    from lowprec.kernels.convert import convert
    from lowprec.patching.accelerate import accelerate
    from lowprec.precision import dtype_support, get_device, get_dtype

__version__ = "0.1.0"
__all__ = [
    "ConfigError",
    "RunError",
    "accelerate",
    "convert",
    "dtype_support",
    "get_device",
    "get_dtype",
    "load",
    "run",
]

_HOMES = {
    "accelerate": "patching.accelerate",
    "convert": "kernels.convert",
    "dtype_support": "precision",
    "get_device": "precision",
    "get_dtype": "precision",
    "load": "decoding.model",
    "run": "cli.runner",
}
_SUBMODULES = ("distributed", "graph", "nn", "optim", "sparse", "testing")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"lowprec.{_HOMES[name]}"), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"lowprec.{name}")
    raise AttributeError(f"module 'lowprec' has no attribute {name!r}")
