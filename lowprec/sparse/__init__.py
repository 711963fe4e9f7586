"""Embedding tables in 16 bits that keep small updates."""

from lowprec.sparse.adagrad import rowwise_adagrad_
from lowprec.sparse.embedding_bag import EmbeddingBag

__all__ = ["EmbeddingBag", "rowwise_adagrad_"]
