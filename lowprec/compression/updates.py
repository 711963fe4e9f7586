"""Keep what a fine-tune on a quantized base has learned.

Its update is smaller than the base's step, so rounding a weight to that same format takes the update away again.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lowprec.errors import ConfigError
from lowprec.models.source import ModelSource
from lowprec.notices import notice
from lowprec.quant import Blocks
from lowprec.quant.rtn import unbiased_q8_0

_WORTH_A_NOTICE, _MOST = 0.05, 0.5  # shares of the layers' weights


def _share_rounded_back(source: ModelSource, options: Mapping[str, Sequence[str]], method: str) -> float:
    """Of the layers' weights that were blocks in training, those that may get the same format again."""
    layout, total, same = source.layout, 0, 0
    for name, format in source.trained_on.items():
        if name in layout.matrices and not layout.matrices[name].at_an_end:
            total += (size := math.prod(layout.shapes[name]))
            is_dithered = (format, method) == ("q8_0", "rtn")
            same += size * (format in options[name] and not is_dithered)
    return same / max(1, total)


def planned(source: ModelSource, format: str) -> dict[str, list[str]]:
    """A format's plan, as the one option of each tensor."""
    return {name: [its] for name, its in source.layout.plan(format).items()}


def check_update(source: ModelSource, options: Mapping[str, Sequence[str]], method: str) -> None:
    """Refuse rounding that would undo most of a fine-tune, and warn of less. `options` are each tensor's formats."""
    if (share := _share_rounded_back(source, options, method)) < _WORTH_A_NOTICE:
        return
    safe = (each for each in ("q6_k", "q5_k_m") if not _share_rounded_back(source, planned(source, each), "gptq"))
    remedy = " or ".join(filter(None, ("q8_0", next(safe, None))))
    problem = (
        f"This model was fine-tuned on a {source.trained_on_format} base. "
        f"Rounding {share:.0%} of its layers' weights to the same format again"
    )
    if method == "rtn" and share > _MOST:
        raise ConfigError(f"{problem} would erase what it learned. Use quantizer.format={remedy}.")
    notice(f"{problem} loses part of what it learned. quantizer.format={remedy}, with rtn, keeps it.")


def keeping_update(
    source: ModelSource, formats: Mapping[str, str], weights: Iterable[tuple[str, Tensor | Blocks]], seed: int
) -> Iterator[tuple[str, Tensor | Blocks]]:
    """A base can lie on Q8_0's levels, as IQ4_NL does, so what becomes Q8_0 is rounded stochastically."""
    generator, trained = torch.Generator().manual_seed(seed), set()
    if source.trained_on_format:
        trained = {name for name, format in source.layout.plan("q4_0").items() if format == "q4_0"}
        if not source.adapter and not source.block_formats:
            trained |= source.started_in.keys()  # a full fine-tune has moved the embedding too
    for name, weight in weights:
        if name in trained and formats[name] == "q8_0" and isinstance(weight, Tensor):
            weight = unbiased_q8_0(source.layout.by_output(name, weight), generator)
        yield name, weight
