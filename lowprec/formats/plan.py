"""Which format each tensor of a model takes. Writing, GPTQ, QLoRA, QAT and decoding all follow this plan."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from lowprec.formats import FLOATS, FORMATS, MIXES, block_format

_AT_THE_ENDS = "q8_0"  # rounding the embedding and the head costs the most
_K_FORMATS = ("q4_k", "q5_k", "q6_k")  # whose models are mixed as llama.cpp mixes them
# The best format at each size. Rows that are not whole blocks of 256 get the best that they can take instead.
_LADDER = ("iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0")
_IN_A_LAYER = re.compile(r"blk\.(\d+)\.(\w+)")
_VALUES = ("attn_v", "attn_qkv")
_LAYERS_OF_70B = 80


@dataclass(frozen=True)
class Quantizable:
    """A matrix that every layer which uses it can read as blocks."""

    inputs: int  # the length of a row, along which blocks lie
    at_an_end: bool = False  # the token embedding, or the head
    key: str = ""  # its name in a GGUF file, if its family has one
    moved: int = 0  # if a GGUF file has its columns in another order, how many of them stay together

    def takes(self, format: str) -> bool:
        block = block_format(format).block
        return self.inputs % block == self.moved % block == 0


@dataclass(frozen=True)
class Outline:
    """What llama.cpp's mixes ask about a model."""

    layers: int = 0
    experts: int = 0
    shares_keys: bool = False  # several heads use each key and value
    is_tied: bool = False  # the embedding is the head too


def plan_formats(
    names: Iterable[str], matrices: Mapping[str, Quantizable], format: str, outline: Outline
) -> dict[str, str]:
    """The format of each of `names` in a model of `format`. What is not among `matrices` stays in f32."""
    format = MIXES.get(format, format)
    if format in FLOATS:
        return {name: format if name in matrices else "f32" for name in names}
    if format in _K_FORMATS:
        values = sorted(layer for layer, role in map(_place, matrices.values()) if role in _VALUES)
        wanted = {name: _in_k_mix(matrix, format, outline, values) for name, matrix in matrices.items()}
    else:
        wanted = {name: _AT_THE_ENDS if matrix.at_an_end else format for name, matrix in matrices.items()}
    return {name: _fitting(matrices[name], wanted[name]) if name in matrices else "f32" for name in names}


def worth_trying(matrix: Quantizable) -> list[str]:
    """The formats among which a matrix may choose in a file of a given size, smallest first."""
    return list(dict.fromkeys(_fitting(matrix, format) for format in _LADDER))


def _fitting(matrix: Quantizable, format: str) -> str:
    return next((name for name in (format, block_format(format).narrower) if name and matrix.takes(name)), "f16")


def _place(matrix: Quantizable) -> tuple[int, str]:
    """Its layer and its role there, such as (3, "ffn_down")."""
    found = _IN_A_LAYER.match(matrix.key)
    return (int(found[1]), found[2]) if found else (0, "")


def _in_k_mix(matrix: Quantizable, format: str, outline: Outline, values: list[int]) -> str:
    """llama.cpp's choice. `values` lists the layers that have a matrix for attention's values."""
    layer, role = _place(matrix)
    if matrix.at_an_end:
        return format if matrix.key.endswith("token_embd.weight") and not outline.is_tied else "q6_k"
    if outline.experts == 8 and role in ("attn_k", *_VALUES):  # they are a small part of such a model
        return "q8_0"
    if role in _VALUES and _is_favoured(values.index(layer), len(values)):
        return "q6_k"
    if role.startswith("ffn_down") and _is_favoured(layer, outline.layers):
        return "q6_k"
    small_values = role in _VALUES and outline.layers == _LAYERS_OF_70B and outline.shares_keys
    if format == "q4_k" and (small_values or (role == "attn_output" and outline.experts == 8)):
        return "q5_k"
    return format


def _is_favoured(index: int, count: int) -> bool:
    """The first and the last eighth, and every third one between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def only_blocks(plan: Mapping[str, str]) -> dict[str, str]:
    """The part of `plan` that is in block formats."""
    return {name: format for name, format in plan.items() if format in FORMATS}


def coarsest(formats: Iterable[str]) -> str:
    """The block format with the fewest bits, by which a mixed model is known."""
    return min(formats, key=lambda name: (block_format(name).bits_per_weight, name))
