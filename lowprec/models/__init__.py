"""Open, build and save models.

Names are fetched when they are first asked for, so that generating from a GGUF never imports transformers.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lowprec.models.source import ModelSource

if TYPE_CHECKING:
    from lowprec.models.gguf_source import open_for_decoding
    from lowprec.models.load import load_model
    from lowprec.models.opening import open_model

__all__ = ["ModelSource", "load_for_decoding", "load_model", "open_for_decoding", "open_model"]

_HOMES = {
    "load_for_decoding": "decoding.backends",  # a layer above this one
    "load_model": "models.load",
    "open_for_decoding": "models.gguf_source",
    "open_model": "models.opening",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"lowprec.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'lowprec.models' has no attribute {name!r}")
