"""What can be learned from fixed embeddings: a head to start from, and labels for texts that have none."""

import re

import numpy as np

from lowprec.labels.calibration import decide
from lowprec.labels.head import LabelHead

NAME_WEIGHT = 0.3  # of the embedding of a label's name, beside the mean of its rows'
_WORD = re.compile(r"[^\W\d_]{3}|[^\x00-\x7f]")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")
_INVERSE_PENALTY = 30.0  # scikit-learn's C
_NEIGHBOURS, _ROUNDS = 10, 20
_SPREAD = 0.6  # the neighbours' share of a text's guess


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


def pseudo_labels(embeddings: np.ndarray, known: np.ndarray, guessed: np.ndarray, is_multi_label: bool) -> np.ndarray:
    """Flags for texts that have no label, by label propagation: a guess moves towards those of the nearest texts.

    `embeddings` are of the rows with the `known` flags, and then of those with the `guessed` probabilities.
    """
    from sklearn.neighbors import kneighbors_graph
    from sklearn.preprocessing import normalize

    graph = kneighbors_graph(embeddings, min(_NEIGHBOURS, len(embeddings) - 1), mode="distance", metric="cosine")
    graph.data = np.maximum(1 - graph.data, 0) ** 3
    graph = normalize(graph + graph.T, "l1")[len(known) :]
    spread = guessed
    for _ in range(_ROUNDS):
        spread = _SPREAD * (graph @ np.vstack([known, spread])) + (1 - _SPREAD) * guessed
    return decide(spread, is_multi_label)[0]
