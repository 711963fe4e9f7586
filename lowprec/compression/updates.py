"""Keep what a fine-tune on a quantized base has learned.

Its update is smaller than the base's step, so rounding a weight to that same format takes the update away again.
"""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from lowprec.errors import ConfigError
from lowprec.formats import FORMATS
from lowprec.models.source import ModelSource
from lowprec.quant import Blocks
from lowprec.quant.rtn import unbiased

_MOST = 0.5  # of the layers' weights
# The other formats that can hold a base's very values. GPTQ then has no rounding errors to carry the update along with.
_ALSO_HELD_BY = {
    "iq4_nl": {"iq4_xs"},
    "iq4_xs": {"iq4_nl"},
    "q4_0": {"q5_0"},
    "q4_1": {"q4_k"},
    "q4_k": {"q4_1"},
    "q5_1": {"q5_k"},
    "q5_k": {"q5_1"},
}


def tuned_formats(source: ModelSource) -> dict[str, str]:
    """The weights that are a base's blocks plus an update, each with the format of those blocks."""
    has_moved_the_ends = not source.adapter and not source.block_formats and source.started_in  # a full fine-tune has
    matrices = source.layout.matrices
    return {
        name: format
        for name, format in source.trained_on.items()
        if name in matrices and (has_moved_the_ends or not matrices[name].at_an_end)
    }


def rounds_back(base: str | None, format: str) -> bool:
    """Whether `format` has the levels of the format `base`. Q8_0's are fine enough to be rounded to stochastically."""
    return base is not None and format != "q8_0" and format in {base, *_ALSO_HELD_BY.get(base, ())}


def _share_rounded_back(source: ModelSource, format: str) -> float:
    layout, plan = source.layout, source.layout.plan(format)
    tuned = {name: base for name, base in tuned_formats(source).items() if not layout.matrices[name].at_an_end}
    sizes = {name: math.prod(layout.shapes[name]) for name in tuned}
    return sum(sizes[name] for name, base in tuned.items() if rounds_back(base, plan[name])) / max(
        1, sum(sizes.values())
    )


def check_update(source: ModelSource, format: str) -> None:
    """Refuse a format that would put most of a fine-tune's weights back on the levels of its base."""
    if (share := _share_rounded_back(source, format)) <= _MOST:
        return
    safe = [each for each in ("q6_k", "q5_k_m", "q4_k_m", "iq4_nl") if _share_rounded_back(source, each) <= _MOST]
    raise ConfigError(
        f"This model was fine-tuned on a {source.trained_on_format} base. Rounding {share:.0%} of its layers' weights "
        f"to the same levels again would erase what it learned. Use quantizer.format={' or '.join(['q8_0', *safe])}."
    )


def stochastic_weights(source: ModelSource, formats: Mapping[str, str], method: str) -> set[str]:
    """Those that `method` would take a part of the update from. Rounding to nearest does in nearly every format."""
    return {
        name
        for name, base in tuned_formats(source).items()
        if formats.get(name) in FORMATS
        and ((method == "rtn" and base != "q8_0") or formats[name] == "q8_0" or rounds_back(base, formats[name]))
    }


def keeping_update(
    source: ModelSource, formats: Mapping[str, str], weights: Iterable[tuple[str, Tensor | Blocks]], seed: int
) -> Iterator[tuple[str, Tensor | Blocks]]:
    """`weights`, with those that hold an update rounded stochastically, which keeps it on average."""
    generator, tuned = torch.Generator().manual_seed(seed), stochastic_weights(source, formats, "rtn")
    for name, weight in weights:
        if name in tuned and isinstance(weight, Tensor):
            weight = unbiased(source.layout.by_output(name, weight), formats[name], generator)
        yield name, weight
