"""A decoder's layers as a list of instructions, which cpu/src/decode.cpp runs in one call.

Instructions read and write ranges of columns in a work matrix, which has a row of fp32 for each token. Every size is
checked as an instruction is added, and every token before a run, so that nothing takes the kernel out of bounds.
"""

import enum
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowprec.kernels.cpu.library import Addresses, Library
from lowprec.kernels.dispatch import require
from lowprec.kernels.panels import Panels, panel_rows

_INSTRUCTION = struct.Struct("<12q2d")


class _Op(enum.IntEnum):
    LOOKUP, NORM, PROJECT, ACTIVATE, ATTEND = range(5)


_ACTIVATIONS = {"silu": 0, "gelu": 1}
_NO_LIMIT = 2**62


class Token(NamedTuple):
    id: int
    position: int
    slot: int  # which of a run's caches is its sequence's


class Cache:
    """The keys and values of one sequence of up to `capacity` tokens, for each attention layer of `program`."""

    def __init__(self, program: "Program", dtype: torch.dtype, capacity: int) -> None:
        require(dtype in (torch.bfloat16, torch.float16), "The cache holds 16-bit values")
        self._program, self.planes = program, tuple(program.planes)
        self.capacity = program.whole_panels(capacity)
        # NumPy's zeros are pages that cost nothing until they are written.
        self.data = torch.from_numpy(np.zeros(self.capacity * program.cached_values, np.int16)).view(dtype)

    def _by_layer(self) -> list[Tensor]:
        parts = self.data.split([count * width * self.capacity for count, width in self.planes])
        return [part.view(count, -1) for part, (count, _) in zip(parts, self.planes, strict=True)]

    def copy(self, capacity: int, length: int) -> "Cache":
        """A cache of `capacity` that holds the first `length` positions of this one."""
        other, kept = Cache(self._program, self.data.dtype, capacity), self._program.whole_panels(length)
        for ours, theirs, (_, width) in zip(self._by_layer(), other._by_layer(), self.planes, strict=True):
            theirs[:, : kept * width] = ours[:, : kept * width]
        return other


class Program:
    def __init__(self, library: Library) -> None:
        self.library, self.width = library, 0
        # For each attention layer, its planes in a cache (keys, then values, for each head) and their padded width.
        self.planes: list[tuple[int, int]] = []
        self.cached_values = 0  # for each position, in all of them
        self._panel = panel_rows(library)
        self._tensors: list[Tensor | None] = [None]
        self._code = bytearray()
        self._limits = {"id": _NO_LIMIT, "position": _NO_LIMIT}
        self._linked: tuple[Tensor, Addresses] | None = None

    def whole_panels(self, count: int) -> int:
        return count + -count % self._panel

    def columns(self, width: int) -> range:
        """Reserve columns, on a cache line of their own."""
        start, self.width = self.width, self.width + width + -width % 16
        return range(start, start + width)

    def _keep(self, tensor: Tensor | None) -> int:
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def _vector(self, values: Tensor | None, length: int) -> int:
        require(values is None or values.shape == (length,), f"A gain or bias must have {length} values")
        return 0 if values is None else self._keep(values.to("cpu", torch.float32).contiguous())

    def _add(
        self, op: _Op, x: range, out: range, add: bool, fields: Sequence[int], scale: float = 1.0, limit: float = 0.0
    ) -> None:
        require(all(0 <= part.start <= part.stop <= self.width for part in (x, out)), "Reserve columns first")
        padded = (*fields, *[0] * (6 - len(fields)))
        self._code += _INSTRUCTION.pack(op, x.start, len(x), out.start, len(out), add, *padded, scale, limit)
        self._linked = None

    def _matrix(self, matrix: Panels, bias: Tensor | None = None) -> tuple[int, ...]:
        addresses = self._keep(matrix.codes), self._keep(matrix.factors), self._vector(bias, matrix.rows)
        return matrix.type, *addresses, matrix.rows

    def lookup(self, table: Panels, out: range, scale: float = 1.0, *, by_position: bool = False) -> None:
        """Each token's row of `table` times `scale`. A position's row is added to what `out` holds."""
        require(table.depth == len(out), "The embedding has another width")
        index = "position" if by_position else "id"
        self._limits[index] = min(self._limits[index], table.rows)
        self._add(_Op.LOOKUP, out, out, by_position, (*self._matrix(table), by_position), scale)

    def norm(
        self, x: range, out: range, gain: Tensor, eps: float, bias: Tensor | None = None, *, add: bool = False
    ) -> None:
        """RMS norm, or with a `bias` layer norm, of each run of `len(gain)` columns."""
        width = len(gain)
        require(len(x) == len(out) and len(x) % width == 0, "The norm has another width")
        fields = self._vector(gain, width), self._vector(bias, width), width, bias is not None
        self._add(_Op.NORM, x, out, add, fields, limit=eps)

    def project(
        self, x: range, out: range, matrix: Panels, bias: Tensor | None = None, *, scale: float = 1.0, add: bool = False
    ) -> None:
        """`scale * (x @ matrix.T + bias)`"""
        require((matrix.rows, matrix.depth) == (len(out), len(x)), "The matrix has another shape")
        self._add(_Op.PROJECT, x, out, add, self._matrix(matrix, bias), scale)

    def activate(self, x: range, out: range, activation: str) -> None:
        """The activation of `x`; if `x` is twice as wide as `out`, of its first half, times its second."""
        require(len(x) in (len(out), 2 * len(out)), "The activation has another width")
        require(activation in _ACTIVATIONS, f"The CPU decoder has no activation {activation}")
        self._add(_Op.ACTIVATE, x, out, False, (_ACTIVATIONS[activation],))

    def attend(self, x: range, out: range, width: int, angles: range, scale: float, cap: float, window: int) -> None:
        """Causal attention on queries, keys and values, in heads of `width`, over the last `window` keys (0: all).

        The start of each query and key turns by the cosines and then sines in the columns `angles`.
        """
        key_heads, rest = divmod(len(x) - len(out), 2 * width)
        require(key_heads > 0 and not rest and len(out) % (key_heads * width) == 0, "The attention heads do not match")
        require(len(angles) <= width and len(angles) % 2 == 0 and angles.stop <= self.width, "The angles do not match")
        require(window >= 0, "A window cannot be negative")
        fields = (self.cached_values, key_heads, width, window, angles.start, len(angles))
        self._add(_Op.ATTEND, x, out, False, fields, scale, cap)
        self.planes.append((2 * key_heads, self.whole_panels(width)))
        self.cached_values += 2 * key_heads * self.whole_panels(width)

    def run(self, work: Tensor, tokens: Sequence[Token] = (), caches: Sequence[Cache] = ()) -> None:
        """`tokens` has one for each row of `work`, with a slot's tokens together and in order."""
        is_matrix = work.is_cpu and work.dtype == torch.float32 and work.is_contiguous()
        require(is_matrix and work.shape[1:] == (self.width,), "The work matrix has another width")
        tokens = tokens or [Token(0, 0, 0)] * len(work)
        require(len(tokens) == len(work), "Each row of the work matrix needs a token")
        self._check(tokens, caches)
        if self._linked is None:
            self._linked = torch.frombuffer(self._code.copy(), dtype=torch.uint8), Addresses(self._tensors)
        code, addresses = self._linked
        rows = [(*token, caches[token.slot].capacity if caches else 0) for token in tokens]
        table = torch.tensor(rows, dtype=torch.int64, device="cpu")
        cached = (Addresses([cache.data for cache in caches]), caches[0].data.dtype) if caches else (None, 0)
        length = len(code) // _INSTRUCTION.size
        self.library.call("run", code, length, addresses, work, self.width, table, len(work), *cached)

    def _check(self, tokens: Sequence[Token], caches: Sequence[Cache]) -> None:
        ours = tuple(self.planes)
        alike = all(cache.planes == ours and cache.data.dtype == caches[0].data.dtype for cache in caches)
        require(alike, "A cache is another program's")
        for token in tokens:
            _check_within("id", token.id, self._limits["id"])
            _check_within("position", token.position, self._limits["position"])
            if self.planes or caches:
                _check_within("slot", token.slot, len(caches))
                _check_within("position", token.position, caches[token.slot].capacity)
        places = [(token.slot, token.position) for token in tokens]
        require(places == sorted(places), "Tokens must be in order")


def _check_within(what: str, value: int, limit: int) -> None:
    if not 0 <= value < limit:
        raise ValueError(f"A token's {what} is outside 0 to {limit - 1}")
