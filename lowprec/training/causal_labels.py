"""Calibrate a causal LM that has learned labels, on its held-out answers."""

import dataclasses

import numpy as np

from lowprec.data.splits import fold_numbers
from lowprec.labels.calibration import Calibration
from lowprec.labels.classification import Classification, Outputs
from lowprec.scoring.baselines import tfidf_out_of_fold, with_tfidf_baseline
from lowprec.scoring.scores import Prediction, Scores
from lowprec.scoring.suspects import Suspect, find_suspects
from lowprec.trainable.base import Trainable
from lowprec.training.loop import History
from lowprec.training.run import Run

_FOLDS = 5


def _outputs(answers: list[Classification], labels: list[str]) -> Outputs:
    """From answers that no calibration has touched."""
    logits = np.log([list(answer.probabilities.values()) for answer in answers])
    chosen = np.array([labels.index(answer.text) for answer in answers])
    return Outputs(logits, np.ones(len(answers)), [answer.tokens for answer in answers], [False] * len(answers), chosen)


def _calibrated(run: Run, scores: Scores, labels: list[str]) -> Scores:
    rated = [(each.case, each.classification) for each in scores.predictions if _is_rated(each)]
    if not rated or all(scores.learned):
        return scores
    outputs = _outputs([answer for _, answer in rated if answer], labels)
    expected = np.array([[label == case.expected.strip() for label in labels] for case, _ in rated])
    calibration = Calibration.fit(outputs.logits, expected, run.cfg.target_precision, chosen=outputs.chosen)
    run.source.training_info = info = dataclasses.replace(run.source.training_info, calibration=calibration)

    def again(each: Prediction) -> Prediction:
        if not (each.classification and _is_rated(each)):
            return each
        return each._replace(classification=info.labeller().classify(_outputs([each.classification], labels))[0])

    by_case = [list(map(again, several)) for several in scores.by_case]
    return dataclasses.replace(scores, by_case=by_case, threshold=calibration.threshold())


def _is_rated(prediction: Prediction) -> bool:
    return bool(prediction.classification and prediction.classification.probabilities)


def _suspects(run: Run) -> list[Suspect] | None:
    """By TF-IDF's folds, since folds of the model itself would take as long again as it did, several times."""
    examples = run.examples
    cases = [case for case in examples.cases() if case]
    if len(cases) < len(examples) or len(np.unique(examples.questions)) < _FOLDS:
        return None
    folds = fold_numbers(examples.questions, examples.expected, _FOLDS, run.cfg.seed)
    return find_suspects(cases, tfidf_out_of_fold(cases, folds), examples.questions)


def conclude_causal_lm(model: Trainable, run: Run, history: History) -> History:
    """Only a run that scores labels has anything to add."""
    labels = run.source.training_info.labels
    if not (labels and history.scores and history.scores.labels):
        return history
    scores = _calibrated(run, history.scores, labels)
    if not run.world.is_main:  # which alone writes the report
        return dataclasses.replace(history, scores=scores)
    return dataclasses.replace(history, scores=with_tfidf_baseline(scores, run.examples), suspects=_suspects(run))
