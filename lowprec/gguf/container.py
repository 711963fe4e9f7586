"""GGUF's header: metadata, and each tensor's name, shape, type and place.

The gguf package's own reader trusts the lengths in a file and takes seconds over a vocabulary, and its writer needs
every tensor's type before the first is made.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from lowprec.errors import ConfigError

ALIGNMENT = 32
_MAGIC = b"GGUF"
_MOST_TYPES = 1024  # llama.cpp's forks number theirs in the hundreds. A larger number is damage.
_TYPES_BEYOND_THE_PACKAGE = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 42: "Q2_0", 43: "F8_E4M3"}
_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.BOOL: "?",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT64: "d",
}
# llama.cpp insists on these: single integers unsigned, arrays of them signed.
_WRITTEN_AS = {
    str: GGUFValueType.STRING,
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    list: GGUFValueType.ARRAY,
    bytes: GGUFValueType.ARRAY,
}


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # in torch's order, the reverse of the file's
    type: GGMLQuantizationType
    offset: int  # from the start of the tensor data

    @property
    def nbytes(self) -> int:
        block, size = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block * size


def _pack(value: Any, kind: GGUFValueType) -> bytes:
    if kind == GGUFValueType.STRING:
        data = value.encode()
        return struct.pack("<Q", len(data)) + data
    if isinstance(value, bytes):
        return struct.pack("<IQ", GGUFValueType.UINT8, len(value)) + value
    if kind == GGUFValueType.ARRAY:
        inner = GGUFValueType.INT32 if type(value[0]) is int else _WRITTEN_AS[type(value[0])]
        return struct.pack("<IQ", inner, len(value)) + b"".join(_pack(item, inner) for item in value)
    return struct.pack("<" + _CODES[kind], value)


def pack_header(metadata: dict[str, Any], tensors: dict[str, TensorInfo]) -> bytes:
    """All that precedes the tensor data. Its length does not depend on the tensors' types or offsets."""
    parts = [_MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        kind = _WRITTEN_AS[type(value)]
        parts += [_pack(key, GGUFValueType.STRING), struct.pack("<I", kind), _pack(value, kind)]
    for name, info in tensors.items():
        rank = len(info.shape)
        parts.append(_pack(name, GGUFValueType.STRING))
        parts.append(struct.pack(f"<I{rank}QIQ", rank, *reversed(info.shape), info.type, info.offset))
    header = b"".join(parts)
    return header + bytes(-len(header) % ALIGNMENT)


class _Cursor:
    """Reads a header, and refuses any length that the rest of the file could not hold."""

    def __init__(self, file: BinaryIO, left: int) -> None:
        self.file, self.left = file, left

    def take(self, size: int) -> bytes:
        if size > self.left:
            raise ValueError("its header runs past the end of the file")
        self.left -= size
        return self.file.read(size)

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self) -> int:
        count = self.number("Q")
        if count > min(self.left, 1 << 26):
            raise ValueError(f"its header has an impossible length, {count}")
        return count

    def text(self) -> str:
        return self.take(self.count()).decode()

    def value(self, kind: GGUFValueType) -> Any:
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind == GGUFValueType.FLOAT32:  # as the shortest decimal, so that 1e-05 reads back as written
            return float(str(np.float32(self.number("f"))))
        if kind != GGUFValueType.ARRAY:
            return self.number(_CODES[kind])
        inner, count = GGUFValueType(self.number("I")), self.count()
        if inner not in _CODES:
            return [self.value(inner) for _ in range(count)]
        dtype = np.dtype("<" + _CODES[inner])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()


class Container:
    """A GGUF file whose tensors are known to lie within it. A damaged one raises ValueError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, TensorInfo] = {}
        self.unknown: dict[str, str] = {}  # the tensors of types whose size is not known, each with its type's name
        size = path.stat().st_size
        with path.open("rb") as file:
            if file.read(4) != _MAGIC:
                raise ConfigError(f"{path} is not a GGUF file. Give a complete .gguf file, or a model's whole folder.")
            self._parse(_Cursor(file, size - 4))
            alignment = self.metadata.get("general.alignment", ALIGNMENT)
            self._start = file.tell() + -file.tell() % alignment
        end = 0
        for name, info in sorted(self.tensors.items(), key=lambda item: item[1].offset):
            gap = info.offset - (end + -end % alignment)
            if gap < 0 or (gap and not self.unknown):
                raise ValueError(f"{name} has a wrong offset")
            end = info.offset + info.nbytes
            if self._start + end > size:
                raise ValueError(f"{name} runs past the end of the file")

    def _parse(self, cursor: _Cursor) -> None:
        if (version := cursor.number("I")) not in (2, 3):
            raise ValueError(f"its version is {version}, not 2 or 3")
        tensor_count, key_count = cursor.count(), cursor.count()
        for _ in range(key_count):
            key = cursor.text()
            if not key or key in self.metadata:
                raise ValueError("a metadata key is empty or repeated")
            self.metadata[key] = cursor.value(GGUFValueType(cursor.number("I")))
        for _ in range(tensor_count):
            name, rank = cursor.text(), cursor.number("I")
            if not 1 <= rank <= 4 or name in self.tensors:
                raise ValueError(f"the entry of tensor {name!r} is damaged")
            shape = tuple(reversed([cursor.number("Q") for _ in range(rank)]))
            number, offset = cursor.number("I"), cursor.number("Q")
            if number < _MOST_TYPES and number not in GGML_QUANT_SIZES:
                self.unknown[name] = _TYPES_BEYOND_THE_PACKAGE.get(number, f"number {number}")
                continue
            self.tensors[name] = info = TensorInfo(shape, GGMLQuantizationType(number), offset)
            if shape[-1] % GGML_QUANT_SIZES[info.type][0]:
                raise ValueError(f"the rows of {name} are not whole blocks")

    def read(self, name: str) -> np.ndarray:
        """A tensor's bytes, a row of them for each of its rows."""
        info = self.tensors[name]
        data = np.fromfile(self.path, np.uint8, count=info.nbytes, offset=self._start + info.offset)
        return data.reshape(math.prod(info.shape[:-1]), -1)
