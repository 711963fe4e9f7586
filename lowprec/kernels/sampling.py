"""One draw from a row of logits, with what top-p and min-p need to accept it, and no sorting."""

from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.kernels.dispatch import library_for


class Drawn(NamedTuple):
    place: int
    weight: float  # against the likeliest's 1
    ahead: float  # the probability of those that are likelier, or as likely and earlier


def draw_token(logits: Tensor, temperature: float, draw: float) -> Drawn:
    """The place at which the running sum of the probabilities passes `draw`, which lies in [0, 1)."""
    if logits.dtype == torch.float32 and (library := library_for(logits)):
        results = logits.new_empty(3, dtype=torch.float64)
        library.call("draw_token", logits.contiguous(), logits.numel(), results, float(temperature), draw)
        place, weight, ahead = results.tolist()
        return Drawn(int(place), weight, ahead)
    weights = ((logits.double() - logits.max()) / temperature).exp()
    running = weights.cumsum(0)
    place = int(torch.searchsorted(running, draw * running[-1], right=True))
    own, earlier, later = weights[place], weights[:place], weights[place + 1 :]
    return Drawn(place, float(own), float((earlier[earlier >= own].sum() + later[later > own].sum()) / running[-1]))
