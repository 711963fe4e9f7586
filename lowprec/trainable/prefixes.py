"""Lay out examples that begin alike as a tree, which has their common tokens once."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """With how many tokens both begin."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def common_opening(examples: Sequence[np.ndarray]) -> np.ndarray:
    """The tokens with which all begin."""
    return examples[0][: min(common_length(examples[0], other) for other in examples)]


def depth_first(examples: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """An order of a walk through their tree that starts with the longest, and what each shares with the one before."""
    longest = max(examples, key=len)

    def place(index: int) -> tuple[int, bytes]:
        # Bytes do not sort as their numbers do, but any such order keeps a branch together.
        return -common_length(examples[index], longest), examples[index].tobytes()

    order = sorted(range(len(examples)), key=place)
    return order, [0, *(common_length(examples[a], examples[b]) for a, b in itertools.pairwise(order))]


class TokenTree(NamedTuple):
    tokens: np.ndarray
    depths: np.ndarray  # each token's position in its examples
    paths: list[np.ndarray]  # for each example, where its tokens are

    @classmethod
    def of(cls, examples: Sequence[np.ndarray], share: bool) -> "TokenTree":
        """Without `share`, each example is a tree of its own, and they keep their order."""
        order, shared = depth_first(examples) if share else (list(range(len(examples))), [0] * len(examples))
        tokens, depths, paths = [], [], {}
        path, size = np.arange(0), 0
        for index, known in zip(order, shared, strict=True):
            new = examples[index][known:]
            tokens.append(new)
            depths.append(known + np.arange(len(new)))
            path = paths[index] = np.concatenate([path[:known], size + np.arange(len(new))])
            size += len(new)
        return cls(np.concatenate(tokens), np.concatenate(depths), [paths[index] for index in range(len(examples))])
