"""Cut text into the equally long windows that GPTQ takes."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from lowprec.chat.templates import leading_ids, with_bos
from lowprec.data import Examples
from lowprec.models.source import ModelSource

WINDOW = 512
CALIBRATION_TOKENS = 32 * WINDOW


def cut_windows(source: ModelSource, texts: Iterable[list[int]], length: int = WINDOW) -> Tensor:
    """`texts` end to end in equal windows, each of which starts with BOS if the model expects one."""
    bos = leading_ids(source.tokenizer)
    tokens = [token for text in texts for token in text]
    length = min(length, source.context_length or length, len(tokens))
    windows, start = [], 0
    while len(window := with_bos(tokens[start : start + length], bos)) >= length:
        windows.append(window[:length])
        start += length - (len(window) - len(tokens[start : start + length]))
    return torch.tensor(windows)


def drawn_windows(source: ModelSource, examples: Examples, tokens: int) -> Tensor:
    """Windows of about `tokens` in all, from all over `examples`, which may be sorted by their answers."""
    order = np.random.default_rng(0).permutation(len(examples))
    count = int(np.searchsorted(examples.lengths[order].cumsum(), tokens)) + 1
    return cut_windows(source, (examples[index].input_ids.tolist() for index in order[:count]))
