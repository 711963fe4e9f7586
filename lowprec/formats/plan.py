"""Which format each tensor of a model takes. Writing, GPTQ, QLoRA, QAT and decoding all follow this plan."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from lowprec.formats import FLOATS, FORMATS, block_format

_AT_THE_ENDS = "q8_0"  # rounding the embedding and the head costs the most


@dataclass(frozen=True)
class Quantizable:
    """A matrix that every layer which uses it can read as blocks."""

    inputs: int  # the length of a row, along which blocks lie
    at_an_end: bool = False  # the token embedding, or the head


def plan_formats(names: Iterable[str], matrices: Mapping[str, Quantizable], format: str) -> dict[str, str]:
    """The format of each of `names` in a model of `format`. What is not among `matrices` stays in f32."""
    return {name: _choose(matrices[name], format) if name in matrices else "f32" for name in names}


def _choose(matrix: Quantizable, format: str) -> str:
    if format in FLOATS:
        return format
    chosen = block_format(_AT_THE_ENDS if matrix.at_an_end else format)
    return "f16" if matrix.inputs % chosen.block else chosen.name


def only_blocks(plan: Mapping[str, str]) -> dict[str, str]:
    """The part of `plan` that is in block formats."""
    return {name: format for name, format in plan.items() if format in FORMATS}


def coarsest(formats: Iterable[str]) -> str:
    """The block format with the fewest bits, by which a mixed model is known."""
    return min(formats, key=lambda name: (block_format(name).bits_per_weight, name))
