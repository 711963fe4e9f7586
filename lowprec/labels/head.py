"""The layer from a text's embedding to a score for each label."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class LabelHead:
    """Its arrays are float32, with a row for each label. It takes embeddings of length 1."""

    labels: list[str]
    weight: np.ndarray
    bias: np.ndarray
    is_multi_label: bool = False
    centroids: np.ndarray | None = None  # of each label's training texts; a checkpoint has none

    def __post_init__(self) -> None:
        count = len(self.labels)
        if not all(isinstance(label, str) for label in self.labels) or not 0 < len(set(self.labels)) == count:
            raise ValueError("its labels are not distinct texts")
        if self.weight.ndim != 2 or len(self.weight) != count or self.bias.shape != (count,):
            raise ValueError(f"its head does not fit its {count} labels")
        if self.centroids is not None and self.centroids.shape != self.weight.shape:
            raise ValueError("its centroids do not fit its head")
        if not (np.isfinite(self.weight).all() and np.isfinite(self.bias).all()):
            raise ValueError("its head is not finite")

    def logits(self, embeddings: np.ndarray) -> np.ndarray:
        return _products(embeddings, self.weight) + self.bias

    def similarities(self, embeddings: np.ndarray) -> np.ndarray:
        """Each text's cosine with the nearest centroid, which is low for a text unlike the training data."""
        if self.centroids is None:
            return np.ones(len(embeddings))
        return _products(embeddings, self.centroids).max(1)


def _products(embeddings: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """By einsum, since BLAS sums in an order that depends on the batch's size."""
    return np.einsum("tw,lw->tl", embeddings.astype(np.float64), rows.astype(np.float64))
