"""The model in a GGUF file: its family, its config and its tensors, with no help from transformers."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from lowprec.architectures.spec import Layer
from lowprec.errors import ConfigError
from lowprec.formats import FLOATS, FORMATS
from lowprec.gguf.joined import halves_of, whole_of
from lowprec.gguf.metadata import read_model
from lowprec.gguf.parts import Parts
from lowprec.gguf.repacking import REPACKED, held_as, repack
from lowprec.gguf.rope import ROPE_TENSORS
from lowprec.notices import notice_once
from lowprec.quant import Blocks, dequantize
from lowprec.quant.blocks import row_chunks

# The decoder applies these where they exist, so it would not notice that a family's file lacks them.
_NORMS_OF_SOME = ("attn_q_norm", "attn_k_norm", "post_attention_norm", "post_ffw_norm")
# Ollama's files hold the vision and audio towers, their projector and a draft head beside the language model.
_OTHER_MODELS = ("v.", "a.", "mm.", "mtp.")


class _Piece(NamedTuple):
    """Some rows of a tensor in the file, or of each matrix in a stack."""

    key: str
    rows: slice = slice(None)


class GgufModel:
    """A damaged file raises ValueError."""

    def __init__(self, name: str, path: Path) -> None:
        self._file = Parts(path)
        self.paths, self.metadata = self._file.paths, self._file.metadata
        self.path = self.paths[0]
        types = {key: info.type.name for key, info in self._file.tensors.items()} | self._file.unknown
        self._of_other_models = sorted(key for key in types if key.startswith(_OTHER_MODELS))
        _check_types(name, {type for key, type in types.items() if not key.startswith(_OTHER_MODELS)})
        passed_over = {*ROPE_TENSORS, *self._of_other_models}
        tensors = {key: info for key, info in self._file.tensors.items() if key not in passed_over}
        self.shapes = {key: info.shape for key, info in tensors.items()}
        self.formats = {key: info.type.name.lower() for key, info in tensors.items()}
        rope = {key: self._values(key) for key in ROPE_TENSORS if key in self._file.tensors}
        self.family, self.values = read_model(name, self.metadata, self.shapes, rope)
        self._pieces: dict[str, list[_Piece]] = {}

    def match(self, wanted: Mapping[str, tuple[int, ...]]) -> None:
        """Find the tensors of these shapes, which `read` then gives by a ModelSpec's names. No other may be there."""
        for key, shape in wanted.items():
            self._pieces[key] = pieces = self._find(self.family.name_in_file(key), shape)
            parts = [_rows(torch.empty(self.shapes[piece.key], device="meta"), piece) for piece in pieces]
            alike = len({part.shape for part in parts}) == 1
            if not alike or _joined(parts).squeeze().shape != torch.empty(shape, device="meta").squeeze().shape:
                raise ValueError(f"{key} is missing or is not {shape}")
        if wrong := [key for key in self._unmatched() if not self.family.is_spare(key, self.values)]:
            raise ValueError(f"its {self.family.gguf_name} has no place for {wrong[0]}")
        self.notice_unused()

    def _unmatched(self) -> list[str]:
        return sorted(self.shapes.keys() - {piece.key for pieces in self._pieces.values() for piece in pieces})

    def notice_unused(self) -> None:
        if unused := self._unmatched() + self._of_other_models:
            notice_once(f"{self.path} has {len(unused)} tensors that the model does not use, such as {unused[0]}.")

    def match_own(self) -> list[str] | None:
        """As `match`, with no model to go by. Gives the names, or None if the file's layers look incomplete."""
        roles = {in_file: role for role, in_file in self.family.renamed.items()}
        for key in self.shapes:
            role = ".".join(roles.get(part, part) for part in key.split("."))
            if self.family.is_spare(key, self.values):
                continue
            if "_exps." in key and (whole := whole_of(key)):
                self._pieces[whole] = [_Piece(half) for half in halves_of(whole)]
            elif "_exps." in key or not halves_of(key):
                self._pieces[role] = [_Piece(key)]
            else:  # where to cut it takes the model's shapes
                return None
        is_there = all(piece.key in self.shapes for pieces in self._pieces.values() for piece in pieces)
        return list(self._pieces) if is_there and self._layers_look_whole() else None

    def _layers_look_whole(self) -> bool:
        """Whether layers that compute alike have the same tensors, and the family's own norms are there."""
        kinds: dict[Layer, dict[str, object]] = {}
        for index, layer in enumerate(self.family.spec(self.values).layers):
            prefix = f"blk.{index}."
            own: dict[str, object] = {
                key.removeprefix(prefix): [self.shapes[piece.key] for piece in pieces]
                for key, pieces in self._pieces.items()
                if key.startswith(prefix)
            }
            if kinds.setdefault(layer, own) != own:
                return False
        norms = {f"{module}.weight" for module in _NORMS_OF_SOME if module in self.family.layer_modules.values()}
        return norms <= {name for own in kinds.values() for name in own}

    def _find(self, key: str, shape: tuple[int, ...]) -> list[_Piece]:
        if key in self.shapes:
            return [_Piece(key)]
        if (whole := whole_of(key)) in self.shapes and len(self.shapes[whole]) > 1:
            is_first = halves_of(whole)[0] == key
            return [_Piece(whole, slice(shape[-2]) if is_first else slice(-shape[-2], None))]
        halves = halves_of(key)
        return [_Piece(half) for half in halves] if all(len(self.shapes.get(half, ())) > 1 for half in halves) else []

    def format_of(self, key: str) -> str | None:
        """The block format in which our kernels can multiply by a matrix, if there is one."""
        keys = [piece.key for piece in self._pieces[key]]
        formats = {held_as(self.formats[each]) if len(self.shapes[each]) > 1 else None for each in keys}
        format = formats.pop()
        if formats or format is None or format not in FORMATS:
            return None
        return None if self.family.columns_moved(key, self.values) % FORMATS[format].block else format

    def is_expanded(self, key: str) -> bool:
        """Whether the file has a tensor in blocks that our kernels cannot use."""
        return not self.format_of(key) and any(self.formats[piece.key] not in FLOATS for piece in self._pieces[key])

    def types_of(self, key: str) -> set[str]:
        return {self.formats[piece.key].upper() for piece in self._pieces[key]}

    def read(self, key: str, blocks: bool) -> Tensor | Blocks:
        """A tensor with its rows in transformers' order. With `blocks`, one that has a `format_of` stays undecoded."""
        format = self.format_of(key) if blocks else None
        load = self._bytes if format else self._values
        stored = _joined([_rows(load(piece.key), piece) for piece in self._pieces[key]])
        rows = self.family.in_file_order(
            key, stored.flatten(0, -2) if stored.ndim > 2 else stored, self.values, back=True
        )
        weight = Blocks(format, rows) if format else rows
        extremes = (weight.scales if isinstance(weight, Blocks) else weight).aminmax()
        if not all(map(math.isfinite, extremes)):
            raise ValueError(f"{key} holds NaN or infinity")
        return weight

    def _bytes(self, key: str) -> Tensor:
        data, type = self._file.read(key), self._file.tensors[key].type
        rows = repack(data, type) if self.formats[key] in REPACKED else torch.from_numpy(data)
        return rows.unflatten(0, self.shapes[key][:-1])

    def _values(self, key: str) -> Tensor:
        """A tensor in its stored float dtype, or decoded to fp32."""
        info, data = self._file.tensors[key], self._file.read(key)
        format = info.type.name.lower()
        if format in FLOATS:
            return torch.from_numpy(data).view(FLOATS[format]).view(info.shape)
        if format in FORMATS:
            return dequantize(Blocks(format, torch.from_numpy(data))).view(info.shape)
        values = torch.empty(len(data), info.shape[-1])
        for rows in row_chunks(values.shape, values.device):
            values[rows] = torch.from_numpy(gguf.dequantize(data[rows], info.type))
        return values.view(info.shape)


def _check_types(name: str, types: set[str]) -> None:
    if unknown := sorted(type for type in types if type.lower() not in FLOATS | FORMATS | REPACKED):
        raise ConfigError(
            f"{name} has tensors of the ggml type {', '.join(unknown)}, which lowprec cannot read. "
            "Use another file of the model, such as its Q4_K_M or Q8_0."
        )


def _rows(tensor: Tensor, piece: _Piece) -> Tensor:
    return tensor[..., piece.rows, :] if tensor.ndim > 1 else tensor


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-2)
