"""Score a model's answers while it trains."""

import dataclasses

import torch

from lowprec.distributed.world import World
from lowprec.scoring.scorer import Scorer
from lowprec.scoring.scores import Scores
from lowprec.trainable.base import Trainable
from lowprec.training.live_decoding import LiveDecoding


@dataclasses.dataclass
class Answering:
    """A run's scorer, and the way in which its model answers."""

    scorer: Scorer
    decoding: LiveDecoding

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
