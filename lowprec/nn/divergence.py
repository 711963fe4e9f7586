"""The KL divergence between two models' predictions, for training and for measuring alike."""

import torch
from torch import Tensor


def kl_divergence(expected: Tensor, logits: Tensor, slope: Tensor | None = None) -> Tensor:
    """Each row's KL(expected ‖ logits) in nats, where both are logits along the last axis.

    `slope`, if given, receives its gradient by `logits`, for callers that do without autograd.
    """
    ours, theirs = logits.log_softmax(-1), expected.detach().log_softmax(-1)
    their_chances = theirs.exp()
    divergences = theirs.sub_(ours).mul_(their_chances).sum(-1)
    if slope is not None:
        torch.sub(ours.exp_(), their_chances, out=slope)
    return divergences
