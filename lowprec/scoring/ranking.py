"""The ranking metrics, each over a query's first ten documents."""

import math
from dataclasses import dataclass

import numpy as np

from lowprec.decoding.answers import Answer

DEPTH = 10
_QUERIES_AT_ONCE = 256


@dataclass(frozen=True)
class Ranking(Answer):
    """Its text is the first document."""

    ranks: tuple[int, ...] = ()  # of each right document, from 1, in rising order


def _found(ranking: Ranking) -> list[int]:
    return [rank for rank in ranking.ranks if rank <= DEPTH]


def ndcg(ranking: Ranking) -> float:
    ideal = range(1, min(len(ranking.ranks), DEPTH) + 1)
    return sum(1 / math.log2(rank + 1) for rank in _found(ranking)) / sum(1 / math.log2(rank + 1) for rank in ideal)


def recall(ranking: Ranking) -> float:
    return len(_found(ranking)) / len(ranking.ranks)


def mrr(ranking: Ranking) -> float:
    return 1 / ranking.ranks[0] if _found(ranking) else 0.0


RANKING_METRICS = {"ndcg": ndcg, "recall": recall, "mrr": mrr}


def rank(queries: np.ndarray, documents: np.ndarray, relevant: list[frozenset[int]], texts: list[str]) -> list[Ranking]:
    """From embeddings of length 1. A wrong document that ties with a right one comes first, so ties never flatter."""
    rankings = []
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        cosines = queries[start : start + _QUERIES_AT_ONCE] @ documents.T
        for row, right in zip(cosines, relevant[start : start + _QUERIES_AT_ONCE], strict=True):
            places = sorted(right)
            wrong = np.delete(row, places)
            best_first = np.sort(row[places])[::-1]
            ranks = tuple(place + int((~(wrong < cosine)).sum()) for place, cosine in enumerate(best_first, 1))
            first = texts[int(row.argmax())]
            rankings.append(Ranking(first, first, ranks=ranks))
    return rankings
