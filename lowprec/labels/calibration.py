"""Make a model's probabilities match how often it is right, going by rows that it had not trained on."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lowprec.errors import ConfigError

USUAL_PRECISION = 0.95
_ALMOST_SURE = 1 - 1e-12  # the highest confidence, so that a threshold of 1 lets nothing pass
_TEMPERATURES = (0.05, 20.0)
_UNFAMILIAR_SHARE = 0.01  # of texts like the training data, which are flagged all the same
_PRECISION_STEPS = 1000  # at most so many thresholds are stored
_BINS = 10
_FEWEST_ABOVE_THRESHOLD = 20  # answers; the surest few are often all right by luck


def check_precision(target: float | None) -> None:
    if target is not None and not 0 < target <= 1:
        raise ConfigError(f"target_precision must be above 0 and at most 1, such as 0.95, not {target}.")


def probabilities_of(logits: np.ndarray, is_multi_label: bool) -> np.ndarray:
    """A softmax over each row or, where a text may have several labels, a sigmoid of each."""
    if is_multi_label:
        return np.exp(-np.logaddexp(0, -logits))
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def decide(
    probabilities: np.ndarray, is_multi_label: bool, chosen: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A flag for each label that is given, and each text's probability that all of its flags are right.

    `chosen` has the place of each text's label, for a model that has chosen already.
    """
    if is_multi_label:
        given = probabilities > 0.5
        confidences = np.where(given, probabilities, 1 - probabilities).prod(1)
    else:
        places = probabilities.argmax(1) if chosen is None else chosen
        given = np.arange(probabilities.shape[1]) == places[:, None]
        confidences = probabilities[given]
    return given, np.minimum(confidences, _ALMOST_SURE)


def precision_curve(confidences: np.ndarray, are_right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct confidence, the lowest first, with the precision and the share of the answers that reach it."""
    thresholds, places, counts = np.unique(confidences, return_inverse=True, return_counts=True)
    reached = counts[::-1].cumsum()[::-1]
    right = np.bincount(places, are_right)[::-1].cumsum()[::-1]
    return thresholds, right / reached, reached / len(confidences)


def calibration_error(confidences: np.ndarray, are_right: np.ndarray) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy, in ten bins of equal width."""
    bins = np.minimum((confidences * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidences - are_right)).sum() / len(confidences))


def _fitted_temperature(confidences_at: Callable[[float], np.ndarray], are_right: np.ndarray) -> float:
    """The one under which the confidences best predict which answers are right."""
    from scipy.optimize import minimize_scalar

    # Platt's targets: a few rows that are all right do not show that the model is never wrong.
    right, wrong = are_right.sum(), (~are_right).sum()
    targets = np.where(are_right, (right + 1) / (right + 2), 1 / (wrong + 2) if wrong else 0)

    def loss(log_temperature: float) -> float:
        confidences = np.maximum(confidences_at(math.exp(log_temperature)), np.finfo(float).tiny)
        return -float(np.mean(targets * np.log(confidences) + (1 - targets) * np.log1p(-confidences)))

    return math.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded").x)


@dataclass(frozen=True)
class Calibration:
    """The default is that of a model whose confidences were never checked, and are taken at their word."""

    temperature: float = 1.0  # divides the logits
    target_precision: float = USUAL_PRECISION
    thresholds: list[float] = field(default_factory=list)  # rising confidences
    precisions: list[float] = field(default_factory=list)  # of the held-out answers that reached each; rising too
    least_similarity: float = -1.0  # a text that is less like the training data is unfamiliar

    def __post_init__(self) -> None:
        is_valid = 0 < self.temperature < math.inf and 0 < self.target_precision <= 1
        if not is_valid or len(self.thresholds) != len(self.precisions):
            raise ValueError("its calibration is impossible")

    @classmethod
    def fit(
        cls,
        logits: np.ndarray,
        expected: np.ndarray,
        target_precision: float = USUAL_PRECISION,
        is_multi_label: bool = False,
        similarities: np.ndarray | None = None,
        chosen: np.ndarray | None = None,
    ) -> "Calibration":
        """From held-out rows. `expected` has a flag for each of their logits."""

        def decided(temperature: float) -> tuple[np.ndarray, np.ndarray]:
            return decide(probabilities_of(logits / temperature, is_multi_label), is_multi_label, chosen)

        are_right = (decided(1.0)[0] == expected).all(1)
        temperature = _fitted_temperature(lambda each: decided(each)[1], are_right)
        thresholds, precisions, shares = precision_curve(decided(temperature)[1], are_right)
        precisions[np.rint(shares * len(are_right)) < _FEWEST_ABOVE_THRESHOLD] = 0
        # The lowest threshold for any target is one whose precision no lower threshold has.
        best = np.maximum.accumulate(precisions)
        steps = np.unique(np.floor(best * _PRECISION_STEPS + 1e-9), return_index=True)[1]
        kept = np.union1d(steps, np.flatnonzero(best >= target_precision)[:1])
        least = -1.0 if similarities is None else np.quantile(similarities, _UNFAMILIAR_SHARE, method="lower")
        return cls(temperature, target_precision, thresholds[kept].tolist(), best[kept].tolist(), float(least))

    def threshold(self, target_precision: float | None = None) -> float:
        """The lowest confidence at which held-out answers reached that precision, or 1 if they never did."""
        check_precision(target_precision)
        target = target_precision or self.target_precision
        if not self.thresholds:
            return target
        place = bisect.bisect_left(self.precisions, target)
        return self.thresholds[place] if place < len(self.thresholds) else 1.0
