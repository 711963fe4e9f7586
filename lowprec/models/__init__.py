"""Open a model, wherever it is stored, and read its weights."""

from lowprec.models.opening import open_model

__all__ = ["open_model"]
