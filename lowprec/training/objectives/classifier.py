"""Teach an encoder the labels of texts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.data import Examples
from lowprec.data.cases import Case
from lowprec.data.texts import LabelledTexts, TextRow, label_flags
from lowprec.labels.calibration import probabilities_of
from lowprec.labels.fitting import name_as_text, one_versus_rest, prototypes, pseudo_labels
from lowprec.labels.head import LabelHead
from lowprec.trainable.encoder import COSINE_SCALE
from lowprec.training.embedding import embed_rows
from lowprec.training.objectives.base import Objective, Selection, Setup

_SELF_TRAINING_FROM = 0.4  # of the steps


class Classifier(Objective):
    """Cross-entropy over the labels or, where a row may have several, of each label by itself.

    The head starts from the untrained encoder's embeddings, and each label's name is one more row to learn. After its
    run, the same object starts each fold of the cross-validation.
    """

    reads = "labels"
    trains = "encoder"
    cross_validates = True

    def check(self, setup: Setup) -> None:
        if not hasattr(self, "_all"):  # the run's own, and not a fold's
            source: Any = setup.source
            examples: Any = setup.examples
            self._all: LabelledTexts = examples
            self.earlier: LabelHead | None = source.head
            self.names = _name_rows(source, self._all.has_pairs)
            self._frozen: dict[TextRow, np.ndarray] = {}

    def extra_memory(self, setup: Setup) -> int:
        source: Any = setup.source
        rows = len(self._all) + len(self._all.unlabelled)
        return source.parameter_count * setup.dtype.itemsize + 3 * rows * source.encoder_spec.width * 4

    def loss(self, predictions: Any) -> Tensor:
        logits, targets = predictions.logits, predictions.batch.targets
        if predictions.is_multi_label:
            return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        return F.cross_entropy(logits, targets, reduction="sum")

    def weight(self, examples: Examples, indices: np.ndarray) -> float:
        return len(indices)

    def start(self, model: Any, setup: Setup, saved: dict[str, Tensor]) -> None:
        self._examples: Any = setup.examples
        self._head, self._setup = model.head, setup
        self._step, self._steps = 0, sum(1 for _ in setup.steps())
        self._guesses: Tensor | None = None  # flags for the unlabelled texts
        if saved:
            self._head.restore(saved)
            self._step, self._guesses = int(saved["step"]), saved.get("guesses")
            return
        if not self._frozen:
            rows = [*self._all.rows, *self.names]
            embeddings = embed_rows(model, rows, setup.max_tokens_per_pass, setup.world)
            self._frozen = dict(zip(rows, embeddings, strict=True))
        self._head.assign(self._with_earlier_labels(self._first_head()))

    def _first_head(self) -> LabelHead:
        labels, rows = self._head.labels, self._examples.rows
        if self._head.is_multi_label:
            rows = [*rows, *self.names]
            return one_versus_rest(labels, np.stack([self._frozen[row] for row in rows]), label_flags(rows, labels))
        vectors = self.centroids(rows, np.stack([self._frozen[row] for row in (*rows, *self.names)]))
        return LabelHead(labels, COSINE_SCALE * vectors, np.zeros(len(labels), np.float32))

    def centroids(self, rows: Sequence[TextRow], embeddings: np.ndarray) -> np.ndarray:
        """Each label's direction, given the embeddings of `rows` and then of `names`."""
        labels = self._head.labels
        names = label_flags(self.names, labels).T.astype(np.float32) @ embeddings[len(rows) :]
        return prototypes(embeddings[: len(rows)], label_flags(rows, labels), names)

    def earlier_places(self) -> tuple[list[int], list[int]]:
        """Of the labels that the starting model knew: their places in this head, and in that one's."""
        known = {label: place for place, label in enumerate(self.earlier.labels if self.earlier else ())}
        shared = [(place, known[label]) for place, label in enumerate(self._head.labels) if label in known]
        return [place for place, _ in shared], [place for _, place in shared]

    def _with_earlier_labels(self, head: LabelHead) -> LabelHead:
        if self.earlier and self.earlier.is_multi_label == head.is_multi_label:
            ours, theirs = self.earlier_places()
            head.weight[ours], head.bias[ours] = self.earlier.weight[theirs], self.earlier.bias[theirs]
        return head

    def select(self, model: Any, examples: Examples, indices: np.ndarray) -> Selection:
        trained = self._examples
        if examples is not trained:  # a validation
            return Selection(examples, indices)
        rows = [self._examples.rows[index] for index in indices]
        # Each name goes with one of the rows, and so comes once in an epoch.
        owners = np.arange(len(self.names)) * len(examples) // max(1, len(self.names))
        rows += [self.names[place] for place in np.flatnonzero(np.isin(owners, indices))]
        self._step += 1
        rows += self._pseudo_labelled(model)
        return Selection(LabelledTexts.of(rows), np.arange(len(rows)))

    def _pseudo_labelled(self, model: Any) -> list[TextRow]:
        """Self-training: once the labelled rows have been learned for a while, each later step has a share of these."""
        texts, first = self._examples.unlabelled, int(self._steps * _SELF_TRAINING_FROM) + 1
        if not texts or self._step < first:
            return []
        if self._guesses is None:
            self._guesses = torch.from_numpy(self._guess(model))
        order = np.argsort(np.random.PCG64(self._setup.seed).random_raw(len(texts)), kind="stable")
        labels, flags = self._head.labels, self._guesses.numpy()
        return [
            dataclasses.replace(texts[index], labels=tuple(labels[place] for place in np.flatnonzero(flags[index])))
            for index in order[self._step - first :: self._steps - first + 1]
        ]

    def _guess(self, model: Any) -> np.ndarray:
        rows, setup, head = self._examples.rows, self._setup, self._head.exported()
        embeddings = embed_rows(model, [*rows, *self._examples.unlabelled], setup.max_tokens_per_pass, setup.world)
        guessed = probabilities_of(head.logits(embeddings[len(rows) :]), head.is_multi_label)
        return setup.world.broadcast(
            pseudo_labels(embeddings, label_flags(rows, head.labels), guessed, head.is_multi_label)
        )

    def state(self) -> dict[str, Tensor]:
        guesses = {} if self._guesses is None else {"guesses": self._guesses}
        return self._head.stored() | {"step": torch.tensor(self._step)} | guesses


def _name_rows(source: Any, has_pairs: bool) -> list[TextRow]:
    """A name is no pair of texts, so pairs have none."""
    texts = {label: text for label in source.training_info.labels if (text := name_as_text(label)) and not has_pairs}
    blank = Case([], [], "", [], {}, "a label's name")
    return [
        TextRow(encoded, (label,), dataclasses.replace(blank, expected=label))
        for label, encoded in zip(texts, source.tokenizer.encode(list(texts.values())), strict=True)
    ]
