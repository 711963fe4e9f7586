"""The table of formats. docs/architecture.md says how to add one."""

from collections.abc import Collection

import torch

from lowprec.errors import ConfigError
from lowprec.formats import iq4_nl, iq4_xs, q4_0, q4_1, q4_k, q5_0, q5_1, q5_k, q6_k, q8_0
from lowprec.formats.base import Fit, Format

__all__ = ["FLOATS", "FORMATS", "MIXES", "Fit", "Format", "block_format", "parse_format"]

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        q4_0.Q4_0(),
        iq4_nl.IQ4_NL(),
        q5_0.Q5_0(),
        q8_0.Q8_0(),
        q4_1.Q4_1(),
        q5_1.Q5_1(),
        iq4_xs.IQ4_XS(),
        q4_k.Q4_K(),
        q5_k.Q5_K(),
        q6_k.Q6_K(),
    )
}
FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# llama.cpp's names for models that are mostly of one format. As there, that format's own name means the same mix.
MIXES = {"q4_k_m": "q4_k", "q5_k_m": "q5_k"}
FILE_FORMATS = (*FORMATS, *MIXES, "bf16", "f16")  # what a whole model can be written as


def block_format(name: str) -> Format:
    """The row for `name`, which the code has chosen. What a user types goes through `parse_format` first."""
    if name not in FORMATS:
        raise ValueError(f"No kernel knows the block format {name!r}")
    return FORMATS[name]


def parse_format(text: str, allowed: Collection[str] = FILE_FORMATS) -> str:
    """The canonical name of a format typed in any letter case; `fp16` is `f16`."""
    name = str(text).strip().lower()
    name = "f16" if name == "fp16" else name
    name = name if name in allowed else MIXES.get(name, name)
    if name not in allowed:
        raise ConfigError(f"Unsupported format {text!r}. Use one of: {', '.join(allowed)}.")
    return name
