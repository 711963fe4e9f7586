"""Fit a head to fixed embeddings, as the start of a fine-tune. A random head learns little from a few rows a label."""

import re

import numpy as np

from lowprec.labels.head import LabelHead

NAME_WEIGHT = 0.3  # of the embedding of a label's name, beside the mean of its rows'
_WORD = re.compile(r"[^\W\d_]{3}|[^\x00-\x7f]")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")
_INVERSE_PENALTY = 30.0  # scikit-learn's C


def name_as_text(label: str) -> str | None:
    """`card_arrival` as "card arrival"; None for a code such as 3 or B, which says nothing."""
    return " ".join(re.split(r"[\s_/]+", _CAMEL_CASE.sub(" ", label))).strip() if _WORD.search(label) else None


def unit(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)).astype(np.float32)


def prototypes(embeddings: np.ndarray, flags: np.ndarray, names: np.ndarray) -> np.ndarray:
    """A direction for each label: the mean of its rows, and some of its name's embedding, which may be zero."""
    counts = flags.sum(0)[:, None]
    vectors = flags.T.astype(np.float32) @ embeddings / np.maximum(counts, 1) + NAME_WEIGHT * names
    return unit(np.where(vectors.any(1, keepdims=True), vectors, embeddings.mean(0)))


def one_versus_rest(labels: list[str], embeddings: np.ndarray, flags: np.ndarray) -> LabelHead:
    """A logistic regression for each label. One that all rows have, or none, gets only its rate."""
    from sklearn.linear_model import LogisticRegression

    rates = (flags.sum(0) + 0.5) / (len(flags) + 1)
    weight, bias = np.zeros((len(labels), embeddings.shape[1]), np.float32), np.log(rates / (1 - rates))
    for place in np.flatnonzero(flags.any(0) & ~flags.all(0)):
        fitted = LogisticRegression(C=_INVERSE_PENALTY, max_iter=1000).fit(embeddings, flags[:, place])
        weight[place], bias[place] = fitted.coef_[0], fitted.intercept_[0]
    return LabelHead(labels, weight, bias.astype(np.float32), is_multi_label=True)
