"""Precision, recall and F1, from the labels that each answer should have had and those that it has."""

import statistics
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from lowprec.data.forms.labels import listed_labels
from lowprec.data.json_answers import split_reasoning

Outcome = tuple[frozenset[str], frozenset[str]]  # the expected labels, and the given ones


def label_set(answer: str) -> frozenset[str]:
    """The labels of a list, or else the answer as one."""
    text = split_reasoning(answer)[1]
    listed = listed_labels(text)
    return frozenset([text] if listed is None else listed)


class Counts(NamedTuple):
    right: int
    expected: int
    given: int

    @property
    def precision(self) -> float:
        return self.right / self.given if self.given else 0.0

    @property
    def recall(self) -> float:
        return self.right / self.expected if self.expected else 0.0

    @property
    def f1(self) -> float:
        """Where no label is expected and none is given, nothing is wrong."""
        total = self.expected + self.given
        return 2 * self.right / total if total else 1.0


def counts_by_label(outcomes: Iterable[Outcome], known: Collection[str] | None = None) -> dict[str, Counts]:
    """Of each label that is expected or given. An answer that is not `known` is wrong, and no label of its own."""
    right, expected, given = Counter[str](), Counter[str](), Counter[str]()
    for wanted, answered in outcomes:
        right.update(wanted & answered)
        expected.update(wanted)
        given.update(answered)
    labels = expected.keys() | {label for label in given if known is None or label in known}
    return {label: Counts(right[label], expected[label], given[label]) for label in sorted(labels)}


def micro_f1(outcomes: Iterable[Outcome], known: Collection[str] | None = None) -> float:
    by_label = counts_by_label(outcomes).values()
    return Counts(*(sum(counts[place] for counts in by_label) for place in range(3))).f1


def macro_f1(outcomes: Iterable[Outcome], known: Collection[str] | None = None) -> float:
    return statistics.fmean([counts.f1 for counts in counts_by_label(outcomes, known).values()] or [1.0])


OVERALL = {"macro_f1": macro_f1, "micro_f1": micro_f1}  # the metrics that are no mean over the answers


def overall_score(metric: str, outcomes: list[Outcome]) -> float:
    """By that metric if it is one of `OVERALL`, and otherwise the accuracy."""
    if metric in OVERALL:
        return OVERALL[metric](outcomes)
    return statistics.fmean(expected == given for expected, given in outcomes)
