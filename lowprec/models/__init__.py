"""Open and load models. The only package that knows transformers' classes and GGUF's names."""

from lowprec.models.fastest import load_for_decoding
from lowprec.models.load import load_model
from lowprec.models.source import ModelSource, open_model

__all__ = ["ModelSource", "load_for_decoding", "load_model", "open_model"]
