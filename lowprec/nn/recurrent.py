"""Convolution and the delta rule over several examples in one row, none of which sees the one before it."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lowprec.kernels.dispatch import wide

_CHUNK = 64  # tokens, to a multiple of which the delta rule pads an example anyway


def causal_convolution(x: Tensor, taps: Tensor, bias: Tensor | None, lengths: Sequence[int]) -> Tensor:
    """Each channel of `x` [tokens, channels] weighted by its row of `taps`, oldest first, in fp32 or wider."""
    gap = x.new_zeros(taps.shape[1] - 1, x.shape[1])
    spaced = torch.cat([part for example in x.split(list(lengths)) for part in (gap, example)])
    # As an image of one column with its channels last, which is how `x` lies, so that nothing is transposed.
    image, kernel = wide(spaced)[None, :, None].permute(0, 3, 1, 2), wide(taps)[:, None, :, None]
    out = (
        F.conv2d(image, kernel, bias if bias is None else wide(bias), groups=len(taps))
        .permute(0, 2, 3, 1)
        .flatten(0, 2)
    )
    sizes = [size for length in lengths for size in (length, len(gap))][:-1]
    return torch.cat(out.split(sizes)[::2])


def by_example(rule: Callable[..., Tensor], inputs: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
    """A causal `rule` on batches [examples, tokens, ...], for `inputs` [tokens, ...] that hold examples end to end."""
    pieces = [each.split(list(lengths)) for each in inputs]
    results: dict[int, Tensor] = {}

    def chunks(example: int) -> int:
        return -(-lengths[example] // _CHUNK)

    for _, group in itertools.groupby(sorted(range(len(lengths)), key=chunks), chunks):
        examples = list(group)
        batch = rule(*(pad_sequence([each[example] for example in examples], batch_first=True) for each in pieces))
        results |= {example: rows[: lengths[example]] for example, rows in zip(examples, batch.unbind(), strict=True)}
    return torch.cat([results[example] for example in range(len(lengths))])
