"""Choose the rows to hold out, for every objective.

The choice is among distinct questions, in the order of their digests and not of the file. So equal questions stay
together, and adding, moving or correcting rows changes it only as far as each label's share demands. scikit-learn's
splitters shuffle positions, and so choose anew when one row is added.
"""

import numpy as np

from lowprec.data.questions import DIGEST, Seen, digest
from lowprec.errors import ConfigError

_REMEDY = "Add other questions, give held-out data as dataset_val.source, or train with none: val_fraction=0."


def _lots(questions: np.ndarray, seed: int) -> np.ndarray:
    salt = f"{seed} ".encode()
    return np.fromiter((digest(salt + question.tobytes()) for question in questions), DIGEST, len(questions))


def _by_label(labels: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """An order of which every beginning has each label in proportion: Webster's method of apportionment."""
    order = np.lexsort((lots, labels))
    _, starts, counts = np.unique(labels[order], return_index=True, return_counts=True)
    ranks = np.arange(len(order)) - np.repeat(starts, counts)
    return order[np.lexsort((lots[order], (ranks + 0.5) / np.repeat(counts, counts)))]


def _with_rare_labels(chosen: np.ndarray, order: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Add a question of each label that has none held out and another to learn from, up to twice the number."""
    names, counts = np.unique(labels, return_counts=True)
    lacking = np.setdiff1d(names[counts > 1], labels[chosen])
    firsts = order[np.sort(np.unique(labels[order], return_index=True)[1])]
    return np.concatenate([chosen, firsts[np.isin(labels[firsts], lacking)][: len(chosen)]])


def held_out_rows(
    questions: np.ndarray, labels: np.ndarray | None, fraction: float, seed: int, seen: Seen
) -> np.ndarray:
    """A flag for each row, from the digests of its question and its label. `seen` is the starting model's."""
    if not 0 <= fraction < 1:
        raise ConfigError(f"val_fraction must be at least 0 and below 1, not {fraction}.")
    if not fraction:
        return np.zeros(len(questions), dtype=bool)
    labels = np.zeros_like(questions) if labels is None else labels
    by_question = np.lexsort((labels, questions))
    distinct, firsts, sizes = np.unique(questions[by_question], return_index=True, return_counts=True)
    labels = labels[by_question][firsts]
    wanted = max(1, round(fraction * len(distinct)))
    if len(distinct) == 1 < len(questions):
        raise ConfigError(f"All {len(questions):,} rows ask the same question, so none can be held out. {_REMEDY}")
    if wanted >= len(distinct):
        raise ConfigError(f"val_fraction={fraction} leaves none of {len(questions)} example(s) to train on. Lower it.")
    is_free = ~seen.has_learned(distinct)
    if not is_free.any():
        raise ConfigError(
            f"The starting model has learned all {len(distinct):,} questions, so none is left to hold out: its score "
            f"on them would say nothing of new data. {_REMEDY} With --config task, that also needs metric=null "
            "keep_best=false patience=null."
        )
    # A question that fills more rows than are to be held out would be most of the score.
    is_usual = is_free & (sizes <= max(fraction * len(questions), 2 * np.median(sizes)))
    is_free = is_usual if is_usual.any() else is_free

    lots = _lots(distinct, seed)
    was_held = seen.has_held_out(distinct)
    earlier, new = (np.flatnonzero(is_free & among) for among in (was_held, ~was_held))
    order = np.concatenate([each[_by_label(labels[each], lots[each])] for each in (earlier, new)])
    if len(earlier) or seen.has_learned(distinct).any():  # most new rows are there to be learned
        wanted = min(wanted, max(1, len(earlier) + round(fraction * len(new))))
    chosen = _with_rare_labels(order[:wanted], order, labels)
    return np.isin(questions, distinct[chosen if len(chosen) < len(distinct) else order[:wanted]])


def fold_numbers(questions: np.ndarray, labels: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each row's fold, from the same digests. Each label's questions are dealt out in turn."""
    distinct, firsts, places = np.unique(questions, return_index=True, return_inverse=True)
    numbers = np.empty(len(distinct), int)
    numbers[np.lexsort((_lots(distinct, seed), labels[firsts]))] = np.arange(len(distinct)) % folds
    return numbers[places]


def shuffled_rows(count: int, fraction: float, seed: int) -> np.ndarray:
    """The flags of the split by position, which training info of format 1 and its checkpoints stand for."""
    # NumPy promises a stable stream for its bit generators only.
    order = np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")
    return np.isin(np.arange(count), order[: max(1, round(fraction * count))])
