"""Teach an embedder to put each query near its document, with in-batch negatives."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.config.schema import setting
from lowprec.data import Examples
from lowprec.data.texts import LabelledTexts
from lowprec.errors import ConfigError
from lowprec.training.embedding import embed_rows
from lowprec.training.objectives.base import Objective, Selection, Setup

_VALIDATION_BATCH = 1024  # pairs that are each other's negatives


@dataclass
class Contrastive(Objective):
    """Each query's cross-entropy over all the documents of its step, as in MultipleNegativesRankingLoss.

    That is no sum over passes, so it uses GradCache (Gao et al. 2021). `select` embeds the step's texts with no graph,
    and finds the loss's gradient for each embedding. Each pass then embeds its texts again, and backpropagates it.
    """

    temperature: float = setting(0.05, "Cosines are divided by it")

    dropout = False  # both embeddings of a text must be the same
    reads: ClassVar[str] = "search"
    trains: ClassVar[str] = "encoder"

    def __post_init__(self) -> None:
        if not 0.001 <= self.temperature <= 10:
            raise ConfigError(f"contrastive.temperature must be from 0.001 to 10, not {self.temperature}.")

    def check(self, setup: Setup) -> None:
        pairs: Any = setup.examples
        if len(pairs.documents) < 2:
            raise ConfigError("Every query has the same document, so there is nothing to tell it from. Add others.")

    def start(self, model: Any, setup: Setup, saved: dict[str, Tensor]) -> None:
        self._setup = setup

    def _embedded(self, model: Any, pairs: Any, indices: np.ndarray) -> tuple[list[Any], Tensor, Tensor]:
        """The distinct texts, their embeddings, and the sum of the queries' losses."""
        rows = [pairs.rows[index] for index in indices]
        candidates = [row.document for row in rows] + [number for row in rows for number in row.negatives]
        distinct, columns = np.unique(candidates, return_inverse=True)
        texts = [*rows, *(pairs.documents[number] for number in distinct)]
        embeddings = torch.from_numpy(embed_rows(model, texts, self._setup.max_tokens_per_pass, self._setup.world))
        # A document that is also right for a query is never its negative.
        is_right = np.stack(
            [np.isin(candidates, list(pairs.relevant[each])) for each in pairs.questions[indices].tolist()]
        )
        np.fill_diagonal(is_right, False)
        with torch.enable_grad():
            queries, documents = embeddings.requires_grad_().split([len(rows), len(distinct)])
            logits = (queries @ documents.T)[:, columns] / self.temperature
            logits = logits.masked_fill(torch.from_numpy(is_right), -torch.inf)
            return texts, embeddings, F.cross_entropy(logits, torch.arange(len(rows)), reduction="sum")

    def select(self, model: Any, examples: Examples, indices: np.ndarray) -> Selection:
        if examples is not self._setup.examples:  # a validation, which needs no second pass
            batches = np.array_split(indices, -(-len(indices) // _VALIDATION_BATCH))
            total = sum(self._embedded(model, examples, batch)[2].item() for batch in batches)
            return Selection(examples, indices[:0], {"loss": total / len(indices)})
        texts, embeddings, loss = self._embedded(model, examples, indices)
        [self._gradients] = torch.autograd.grad(loss, embeddings)
        self._queries, self._loss_of_a_text = len(indices), loss.item() / len(texts)
        return Selection(LabelledTexts.of(texts), np.arange(len(texts)))

    def weight(self, examples: Examples, indices: np.ndarray) -> float:
        return self._queries

    def loss(self, predictions: Any) -> Tensor:
        """It has the gradient that was cached, and as its value the pass's share of the step's loss."""
        embeddings, indices = predictions.embeddings, list(predictions.batch.indices)
        surrogate = (embeddings * self._gradients[indices].to(embeddings.device)).sum()
        return surrogate - surrogate.detach() + self._loss_of_a_text * len(indices)
