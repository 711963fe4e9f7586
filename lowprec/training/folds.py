"""Cross-validate a classifier that has learned every row, and calibrate it on what the folds' models predicted."""

import dataclasses
from typing import Any

import numpy as np

from lowprec.data.questions import Seen
from lowprec.data.splits import fold_numbers
from lowprec.data.texts import LabelledTexts, label_flags
from lowprec.distributed.world import World
from lowprec.labels.calibration import Calibration
from lowprec.labels.classification import Outputs
from lowprec.labels.head import LabelHead
from lowprec.notices import notice
from lowprec.scoring.baselines import with_tfidf_baseline
from lowprec.scoring.suspects import find_suspects
from lowprec.training.datasets import TrainingData
from lowprec.training.embedding import embed_rows
from lowprec.training.loop import History, train_steps
from lowprec.training.run import Run

# k folds cost k - 1 times the run itself. More of them leave each more to learn from, which matters with few rows.
_FOLDS_UP_TO_ROWS = {300: 5, 3000: 3}
_FEWEST_FOLDS = 2
_FEWEST_TO_RECALIBRATE = 100  # new rows; with fewer, a model keeps the calibration that it had
_LEAST_LABELS_COVERED = 0.5  # by those rows


def _fold_count(run: Run) -> int:
    usual = next((folds for rows, folds in _FOLDS_UP_TO_ROWS.items() if len(run.examples) <= rows), _FEWEST_FOLDS)
    count = min(usual if run.cfg.folds is None else run.cfg.folds, len(np.unique(run.examples.questions)))
    return count if count >= _FEWEST_FOLDS else 0


def _centroids(model: Any, run: Run, earlier: LabelHead | None) -> np.ndarray:
    """A label that has no row in this run keeps the centroid that it had."""
    objective: Any = run.objective
    examples: Any = run.examples
    embeddings = embed_rows(model, [*examples.rows, *objective.names], run.budget, run.world)
    centroids = objective.centroids(examples.rows, embeddings)
    if earlier and earlier.centroids is not None:
        counts = label_flags(examples.rows, model.head.labels).sum(0)
        for ours, theirs in zip(*objective.earlier_places(), strict=True):
            if not counts[ours]:
                centroids[ours] = earlier.centroids[theirs]
    return centroids


def _predict_fold(run: Run, is_held_out: np.ndarray, earlier: LabelHead | None) -> tuple[np.ndarray, np.ndarray]:
    """Train as the run did, in this process, on the other rows. Gives those rows' logits and similarities."""
    trained, held_out = run.examples.divide(is_held_out)
    assert isinstance(held_out, LabelledTexts)
    alone: dict[str, Any] = {"resume_from_checkpoint": False, "keep_best": False}
    alone |= dict.fromkeys(("patience", "run_val_every_n_steps", "metric_logger"))
    cfg = dataclasses.replace(run.cfg, batch_size=run.plan.examples_per_step, gradient_accumulation_steps=1, **alone)
    fold = Run(cfg, run.source, TrainingData(trained), run.device, run.dtype, embedded=True)
    model: Any = fold.load_model()
    train_steps(model, fold, None, run.objective)
    head = model.head.exported(_centroids(model, fold, earlier))
    embeddings = embed_rows(model, held_out.rows, run.budget, World())
    return head.logits(embeddings), head.similarities(embeddings)


def _out_of_fold(run: Run, numbers: np.ndarray, earlier: LabelHead | None) -> Outputs:
    """Each rank trains its share of the folds."""
    count, world, own = int(numbers.max()) + 1, run.world, {}
    for fold in range(world.rank, count, world.size):
        notice(f"Cross-validation, fold {fold + 1} of {count}:")
        own[fold] = _predict_fold(run, numbers == fold, earlier)
    logits, similarities = np.empty((len(numbers), len(run.source.training_info.labels or ()))), np.empty(len(numbers))
    for share in world.gather(own):
        for fold, predicted in share.items():
            logits[numbers == fold], similarities[numbers == fold] = predicted
    examples: Any = run.examples
    return Outputs(logits, similarities, examples.lengths, [row.encoded.is_truncated for row in examples.rows])


def _calibrate(run: Run, examples: Any, outputs: Outputs, is_new: np.ndarray) -> None:
    """`is_new` marks the rows that the model which answered them had never learned."""
    info, target = run.source.training_info, run.cfg.target_precision
    expected = label_flags(examples.rows, info.labels or ())[is_new]
    calibration = run.earlier_calibration
    if calibration and (is_new.sum() < _FEWEST_TO_RECALIBRATE or expected.any(0).mean() < _LEAST_LABELS_COVERED):
        notice(
            f"Only {is_new.sum():,} row(s), of {expected.any(0).sum():,} label(s), are new to the starting model, so "
            "it keeps its calibration. For a score and a threshold that cover every label, train on all rows afresh."
        )
        calibration = dataclasses.replace(calibration, target_precision=target)
    elif is_new.any():
        logits, similarities = outputs.logits[is_new], outputs.similarities[is_new]
        calibration = Calibration.fit(logits, expected, target, info.multi_label, similarities)
    else:
        notice("The model has learned every held-out row, so its confidence is not calibrated.")
    run.source.training_info = dataclasses.replace(info, calibration=calibration)


def conclude_classifier(model: Any, run: Run, history: History) -> History:
    """The scores are of the held-out data if there is any, and else of the folds."""
    objective: Any = run.objective
    examples, earlier = run.examples, objective.earlier
    model.centroids = _centroids(model, run, earlier)
    answering: Any = run.answering
    validated = answering.outputs(model, run.world) if answering else None
    scores, suspects = None, None
    if count := _fold_count(run):
        numbers = fold_numbers(examples.questions, examples.expected, count, run.cfg.seed)
        outputs = _out_of_fold(run, numbers, earlier)
        _calibrate(run, examples, outputs, ~run.seen_before.has_learned(examples.questions))
        scorer: Any = run.cfg.scorer(run.source, examples, run.cfg.seed)
        learned = run.seen_before.has_learned(examples.questions).tolist()
        scores = dataclasses.replace(scorer.judge_outputs(outputs), learned=learned, folds=count)
        suspects = find_suspects(
            scores.cases, run.source.training_info.labeller().classify(outputs), examples.questions
        )
    elif validated:
        held_out, seen = answering.scorer.examples, run.source.training_info.run.seen or Seen()
        _calibrate(run, held_out, validated, ~seen.has_learned(held_out.questions))
    else:
        notice("No rows were held out, so the model has no score, and its confidence is not calibrated.")
    if validated and history.scores:
        scores = dataclasses.replace(answering.scorer.judge_outputs(validated), candidates=history.scores.candidates)
        scores = with_tfidf_baseline(scores, examples)
    elif scores:
        scores = with_tfidf_baseline(scores, folds=numbers)
    return dataclasses.replace(history, scores=scores, suspects=suspects)
