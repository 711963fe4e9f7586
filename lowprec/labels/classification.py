"""What a model says of a text when its answers are labels."""

import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from lowprec.labels.calibration import Calibration, decide, probabilities_of


def labels_text(labels: Collection[str], is_multi_label: bool, separator: str | None = None) -> str:
    """One label as it is. Several are joined by `separator`, or else are a JSON list."""
    if not is_multi_label:
        return next(iter(labels), "")
    return separator.join(sorted(labels)) if separator else json.dumps(sorted(labels), ensure_ascii=False)


@dataclass(frozen=True)
class Classification:
    """The default is the answer to a blank text."""

    text: str = ""  # the labels, as one answer
    labels: tuple[str, ...] = ()
    is_multi_label: bool = False
    confidence: float = 0.0  # the probability that `labels` is exactly right
    runner_up: str | None = None  # the likeliest of the other labels
    probabilities: dict[str, float] = field(default_factory=dict)
    needs_review: bool = True
    is_unfamiliar: bool = False  # unlike the training data
    is_truncated: bool = False
    tokens: int = 0  # that were read

    def probability_of(self, labels: Collection[str]) -> float:
        """That the text has exactly these labels."""
        if not self.probabilities.keys() >= set(labels):
            return 0.0
        if self.is_multi_label:
            return math.prod(p if label in labels else 1 - p for label, p in self.probabilities.items())
        return self.probabilities[min(labels)] if len(labels) == 1 else 0.0


@dataclass(frozen=True)
class Outputs:
    """What a model computed for some texts, before calibration. Each array has a row for each text."""

    logits: np.ndarray
    similarities: np.ndarray  # to the training data
    tokens: Sequence[int]
    are_truncated: Sequence[bool]
    chosen: np.ndarray | None = None  # the place of each one's label, if the model wrote one


@dataclass(frozen=True)
class Labeller:
    """Turns a model's outputs into its answers."""

    labels: list[str]
    calibration: Calibration
    is_multi_label: bool = False
    separator: str | None = None

    def classify(self, outputs: Outputs, target_precision: float | None = None) -> list[Classification]:
        calibration, threshold = self.calibration, self.calibration.threshold(target_precision)
        probabilities = probabilities_of(outputs.logits / calibration.temperature, self.is_multi_label)
        given, confidences = decide(probabilities, self.is_multi_label, outputs.chosen)
        others = np.where(given, -np.inf, outputs.logits).argmax(1)
        results = []
        for row, confidence in enumerate(confidences.tolist()):
            labels = tuple(self.labels[place] for place in np.flatnonzero(given[row]))
            is_unfamiliar = bool(outputs.similarities[row] < calibration.least_similarity)
            is_truncated = bool(outputs.are_truncated[row])
            results.append(
                Classification(
                    text=labels_text(labels, self.is_multi_label, self.separator),
                    labels=labels,
                    is_multi_label=self.is_multi_label,
                    confidence=confidence,
                    runner_up=None if given[row].all() else self.labels[others[row]],
                    probabilities=dict(zip(self.labels, probabilities[row].tolist(), strict=True)),
                    needs_review=confidence < threshold or is_unfamiliar or is_truncated,
                    is_unfamiliar=is_unfamiliar,
                    is_truncated=is_truncated,
                    tokens=int(outputs.tokens[row]),
                )
            )
        return results
