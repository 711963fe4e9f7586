"""Score a model's answers while it trains."""

import dataclasses
from typing import Any

import torch

from lowprec.decoding.encoder import head_outputs
from lowprec.distributed.world import World
from lowprec.labels.classification import Outputs
from lowprec.scoring.scorer import LabelScorer, RankingScorer, Scorer
from lowprec.scoring.scores import Scores
from lowprec.trainable.base import Trainable
from lowprec.training.embedding import embed_rows
from lowprec.training.live_decoding import LiveDecoding


@dataclasses.dataclass
class Answering:
    """A run's scorer, and the way in which its model answers."""

    scorer: Any  # of the model's kind
    decoding: LiveDecoding
    budget: int  # tokens in a pass

    @property
    def memory_bytes(self) -> int:
        return self.decoding.memory_bytes(self.scorer.cached_tokens)

    @torch.no_grad()
    def scores(self, model: Trainable, world: World) -> Scores:
        """Every rank answers its share, and each gets the scores of rank 0, so that all decide alike."""
        own = list(self.scorer.answers(self.decoding.backend(model), slice(world.rank, None, world.size)))
        shares = world.gather(own)
        count = sum(map(len, shares))
        return world.broadcast(self.scorer.judge(shares[row % world.size][row // world.size] for row in range(count)))


class LabelAnswering(Answering):
    """An encoder answers as it is, with no decoder."""

    @property
    def memory_bytes(self) -> int:
        return 0

    def outputs(self, model: Any, world: World) -> Outputs:
        rows = self.scorer.examples.rows
        embeddings = embed_rows(model, rows, self.budget, world)
        return head_outputs(model.head.exported(model.centroids), embeddings, [row.encoded for row in rows])

    def scores(self, model: Trainable, world: World) -> Scores:
        return world.broadcast(self.scorer.judge_outputs(self.outputs(model, world)))


class RankingAnswering(LabelAnswering):
    def scores(self, model: Trainable, world: World) -> Scores:
        return world.broadcast(self.scorer.judge_embeddings(embed_rows(model, self.scorer.texts, self.budget, world)))


ANSWERING: dict[type, type[Answering]] = {
    Scorer: Answering,
    LabelScorer: LabelAnswering,
    RankingScorer: RankingAnswering,
}
