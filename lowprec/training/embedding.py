"""Embed rows with an encoder that is in training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lowprec.data.texts import LabelledTexts, TextRow
from lowprec.distributed.world import World
from lowprec.training.objectives.base import Selection
from lowprec.training.passes import Groups, with_progress


@torch.no_grad()
def embed_rows(model: Any, rows: Sequence[TextRow], budget: int, world: World) -> np.ndarray:
    """float32 [rows, width]. The ranks divide the work, and each gets all of the result."""
    model.eval()
    groups = Groups(Selection(LabelledTexts.of(rows), np.arange(len(rows))), 1)
    own = []
    for indices, counts in with_progress(groups.evaluation_passes(budget, world), "Embedding"):
        embedded = model(groups.batch(indices, model), lambda predictions: predictions.embeddings)
        if counts:
            own.append((indices, embedded.cpu().numpy()))
    embeddings = np.empty((len(rows), model.encoder.spec.width), np.float32)
    for share in world.gather(own):
        for indices, part in share:
            embeddings[indices] = part
    return embeddings
