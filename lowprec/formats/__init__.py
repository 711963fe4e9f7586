"""The table of formats. docs/architecture.md says how to add one."""

from collections.abc import Collection

import torch

from lowprec.errors import ConfigError
from lowprec.formats import iq4_nl, q4_0, q5_0, q8_0
from lowprec.formats.base import Fit, Format

__all__ = ["FLOATS", "FORMATS", "Fit", "Format", "block_format", "parse_format"]

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        q4_0.Q4_0(),
        iq4_nl.IQ4_NL(),
        q5_0.Q5_0(),
        q8_0.Q8_0(),
    )
}
FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
FILE_FORMATS = (*FORMATS, "bf16", "f16")  # what a whole model can be written as


def block_format(name: str) -> Format:
    """The row for `name`, which the code has chosen. What a user types goes through `parse_format` first."""
    if name not in FORMATS:
        raise ValueError(f"No kernel knows the block format {name!r}")
    return FORMATS[name]


def parse_format(text: str, allowed: Collection[str] = FILE_FORMATS) -> str:
    """The canonical name of a format typed in any letter case; `fp16` is `f16`."""
    name = str(text).strip().lower()
    name = "f16" if name == "fp16" else name
    if name not in allowed:
        raise ConfigError(f"Unsupported format {text!r}. Use one of: {', '.join(allowed)}.")
    return name
