"""Optimizers that keep small updates in 16-bit weights."""

from lowprec.optim.adamw import AdamW
from lowprec.optim.rowwise_adagrad import RowwiseAdagrad
from lowprec.optim.scaler import LossScaler

__all__ = ["AdamW", "LossScaler", "RowwiseAdagrad"]
