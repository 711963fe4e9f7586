"""The token windows that a model is calibrated and measured on."""

import dataclasses
import itertools

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from lowprec.chat.prompts import prompt_ids
from lowprec.compression.gptq.windows import CALIBRATION_TOKENS, WINDOW, cut_windows, drawn_windows
from lowprec.compression.texts import MEASURING_TEXT, OPENINGS, QUESTIONS
from lowprec.data import DatasetConfig, Examples
from lowprec.data.load import load_examples
from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.decoder import Decoder
from lowprec.decoding.sampling import Sampling
from lowprec.models.source import ModelSource
from lowprec.notices import notice

MEASURING_TOKENS = 8 * WINDOW
WRITTEN_TOKENS = 192  # after each opening or question


def _from_dataset(source: ModelSource, dataset: DatasetConfig, tokens: int) -> Tensor:
    """Windows from the start of `dataset`: about `tokens` in all, unless it sets its own `max_examples`."""
    length = dataset.max_seq_len or WINDOW
    most = dataset.max_examples or tokens // 16
    bounded = dataclasses.replace(dataset, max_seq_len=length, max_examples=most, train_on_input=True)
    examples = load_examples(bounded, source.tokenizer, source.context_length, keep_template=True)
    count = len(examples) if dataset.max_examples else int(np.searchsorted(examples.lengths.cumsum(), tokens)) + 1
    return cut_windows(
        source, (examples[index].input_ids.tolist() for index in range(min(count, len(examples)))), length
    )


def calibration_windows(source: ModelSource, dataset: DatasetConfig | Examples | None) -> Tensor | None:
    """Token ids [windows, length] from `dataset`; None without one."""
    if dataset is None:
        return None
    if isinstance(dataset, Examples):
        windows = drawn_windows(source, dataset, CALIBRATION_TOKENS)
    else:
        windows = _from_dataset(source, dataset, CALIBRATION_TOKENS)
    if windows.numel() < CALIBRATION_TOKENS // 4:
        notice(f"Only {windows.numel():,} calibration tokens; gptq may overfit. {CALIBRATION_TOKENS:,} is usual.")
    return windows


def measuring_windows(source: ModelSource, dataset: DatasetConfig | None) -> Tensor:
    """Token ids [windows, length] from `dataset`, or from a built-in text that calibration never uses."""
    if dataset is not None:
        return _from_dataset(source, dataset, MEASURING_TOKENS)
    return cut_windows(source, [prompt_ids(source.tokenizer, MEASURING_TEXT, chat=False)], WINDOW // 2)


def overlap(calibration: Tensor, measuring: Tensor) -> bool:
    """Whether the two have a window in common, as the same file under any name or limit does."""
    length = min(calibration.shape[1], measuring.shape[1])
    seen = set(map(tuple, calibration[:, :length].tolist()))
    return not seen.isdisjoint(map(tuple, measuring[:, :length].tolist()))


def written_windows(source: ModelSource, device: torch.device, dtype: torch.dtype, seed: int, tokens: int) -> Tensor:
    """At least `tokens` of varied text and chat, which the model writes itself."""
    tokenizer, context = source.tokenizer, source.context_length or WINDOW
    groups = [[prompt_ids(tokenizer, text, chat=False) for text in OPENINGS]]
    groups.append([prompt_ids(tokenizer, text) for text in QUESTIONS])
    model = load_for_decoding(source, device, dtype, "q8_0")
    generator = torch.Generator().manual_seed(seed)
    texts: list[list[int]] = []
    with tqdm(desc="Writing text", total=tokens, unit="token", leave=False, mininterval=5) as progress:
        for turn in itertools.count():
            if (done := sum(map(len, texts))) >= tokens + WINDOW:
                break
            prompts = [ids[: context // 2] for ids in groups[turn % 2]]
            length = min(WRITTEN_TOKENS, max(32, -(-(tokens + WINDOW - done) // len(prompts))))
            # Answers may end; documents run on.
            decoder = Decoder(model, tokenizer, Sampling(length, 0 if turn % 2 else length, temperature=1.0))
            written = [list(ids) for ids in prompts]
            for row, token in decoder.tokens(prompts, [generator] * len(prompts)):
                written[row].append(token)
                progress.update()
            texts += [ids + decoder.stops[:1] for ids in written]
    return cut_windows(source, (texts[index] for index in torch.randperm(len(texts), generator=generator)))
