"""Open, build and save models."""

import importlib
from typing import Any

from lowprec.models.load import load_model
from lowprec.models.opening import open_model
from lowprec.models.source import ModelSource

__all__ = ["ModelSource", "load_for_decoding", "load_model", "open_model"]


def __getattr__(name: str) -> Any:
    # A public name of this package whose home is a layer above it, so it is fetched only when asked for.
    if name == "load_for_decoding":
        return importlib.import_module("lowprec.decoding.backends").load_for_decoding
    raise AttributeError(f"module 'lowprec.models' has no attribute {name!r}")
