"""A decoder's layers as a list of instructions, which cpu/src/decode.cpp runs in one call.

Instructions read and write ranges of columns in a work matrix, which has a row of fp32 for each token. Every size is
checked as an instruction is added, and every token before a run, so that nothing takes the kernel out of bounds.
"""

import enum
import mmap
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.kernels.cpu.library import Addresses, Library
from lowprec.kernels.dispatch import require
from lowprec.kernels.panels import Panels, panel_rows

_FIELDS = 12  # the most that an instruction has of its own
_INSTRUCTION = struct.Struct(f"<{6 + _FIELDS}q2d")


class _Op(enum.IntEnum):
    LOOKUP, NORM, PROJECT, MULTIPLY, ATTEND, CONVOLVE, DELTA_RULE, ROUTE, EXPERTS = range(9)


_FUNCTIONS = ("silu", "gelu", "sigmoid", "identity")
_NO_LIMIT = 2**62
_NO_COLUMNS = range(0)


class Token(NamedTuple):
    id: int
    position: int
    slot: int  # which of a run's caches is its sequence's


class Cache:
    """What `program` remembers of one sequence: keys and values of up to `capacity` tokens, and recurrent states."""

    def __init__(self, program: "Program", dtype: torch.dtype, capacity: int) -> None:
        require(dtype in (torch.bfloat16, torch.float16), "The cache holds 16-bit values")
        self._program, self.planes = program, tuple(program.planes)
        self.capacity = program.whole_panels(capacity)
        # Pages of zeros, which cost nothing until they are written. NumPy's would be huge ones, and all soon touched.
        values = self.capacity * program.cached_values
        pages = mmap.mmap(-1, max(1, values) * dtype.itemsize, access=mmap.ACCESS_COPY)
        self.data = torch.frombuffer(pages, dtype=dtype)[:values]
        self.state = torch.zeros(program.state_values, dtype=torch.float32, device="cpu")

    def _by_layer(self) -> list[Tensor]:
        parts = self.data.split([count * width * self.capacity for count, width in self.planes])
        return [part.view(count, -1) for part, (count, _) in zip(parts, self.planes, strict=True)]

    def copy(self, capacity: int, length: int) -> "Cache":
        """A cache of `capacity` that holds the first `length` positions of this one, and its latest state."""
        other, kept = Cache(self._program, self.data.dtype, capacity), self._program.whole_panels(length)
        for ours, theirs, (_, width) in zip(self._by_layer(), other._by_layer(), self.planes, strict=True):
            theirs[:, : kept * width] = ours[:, : kept * width]
        other.state.copy_(self.state)
        return other


class Choices(NamedTuple):
    """Columns that `route` has filled: the numbers of the experts that a token uses, then their weights."""

    columns: range
    experts: int  # to choose from


class Program:
    def __init__(self, library: Library) -> None:
        self.library, self.width = library, 0
        # For each attention layer, its planes in a cache (keys, then values, for each head) and their padded width.
        self.planes: list[tuple[int, int]] = []
        self.cached_values = 0  # for each position, in all of them
        self.state_values = 0  # of all recurrent layers
        self._panel = panel_rows(library)
        self._tensors: list[Tensor | None] = [None]
        self._code = bytearray()
        self._limits = {"id": _NO_LIMIT, "position": _NO_LIMIT}
        self._linked: tuple[Tensor, Addresses] | None = None

    def __len__(self) -> int:
        return len(self._code) // _INSTRUCTION.size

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
        self._require_reserved(x, out)
        padded = (*fields, *[0] * (_FIELDS - len(fields)))
        self._code += _INSTRUCTION.pack(op, x.start, len(x), out.start, len(out), add, *padded, scale, limit)
        self._linked = None

    def _require_reserved(self, *parts: range) -> None:
        require(all(0 <= part.start <= part.stop <= self.width for part in parts), "Reserve columns first")

    def _matrix(self, matrix: Panels) -> tuple[int, ...]:
        return matrix.type, self._keep(matrix.codes), self._keep(matrix.factors), matrix.rows

    def _state(self, values: int) -> int:
        """Reserve room in each sequence's state, on a cache line of its own."""
        start, self.state_values = self.state_values, self.state_values + values + -values % 16
        return start

    def lookup(
        self, table: Panels, out: range, scale: float = 1.0, *, by_position: bool = False, add: bool = False
    ) -> None:
        """Each token's row of `table`, or its position's, times `scale`."""
        require(table.depth == len(out), "The embedding has another width")
        index = "position" if by_position else "id"
        self._limits[index] = min(self._limits[index], table.rows)
        self._add(_Op.LOOKUP, out, out, add, (*self._matrix(table), by_position), scale)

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
        self._add(_Op.PROJECT, x, out, add, (*self._matrix(matrix), self._vector(bias, matrix.rows)), scale)

    def multiply(
        self,
        x: range,
        out: range,
        function: str = "identity",
        other: range = _NO_COLUMNS,
        *,
        scale: float = 1.0,
        add: bool = False,
    ) -> None:
        """`function(x) * other * scale`, where `other` is as wide as `x`, one column, or left out."""
        require(len(x) == len(out) and len(other) in (0, 1, len(x)), "The factors have another width")
        self._require_reserved(other)
        self._add(_Op.MULTIPLY, x, out, add, (_function(function), other.start, len(other)), scale)

    def attend(
        self,
        x: range,
        out: range,
        width: int,
        angles: range,
        scale: float,
        cap: float,
        window: int,
        keys_of: int | None = None,
    ) -> int:
        """Causal attention on queries, keys and values, in heads of `width`, over the last `window` keys (0: all).

        The start of each query and key turns by the cosines and then sines in the columns `angles`. Returns a number
        for its keys and values, which a later layer that has only queries gives as `keys_of`.
        """
        if keys_of is None:
            keys_of, key_heads = len(self.planes), (len(x) - len(out)) // (2 * width)
            self.planes.append((2 * key_heads, self.whole_panels(width)))
            self.cached_values += 2 * key_heads * self.whole_panels(width)
            inputs = len(out) + 2 * key_heads * width
        else:
            key_heads, inputs = self.planes[keys_of][0] // 2, len(out)
        same_width = self.planes[keys_of][1] == self.whole_panels(width) and len(x) == inputs
        require(
            same_width and key_heads > 0 and len(out) % (key_heads * width) == 0, "The attention heads do not match"
        )
        require(len(angles) <= width and len(angles) % 2 == 0 and angles.stop <= self.width, "The angles do not match")
        require(window >= 0, "A window cannot be negative")
        cached_before = sum(count * padded for count, padded in self.planes[:keys_of])
        fields = (cached_before, key_heads, width, window, angles.start, len(angles))
        self._add(_Op.ATTEND, x, out, False, fields, scale, cap)
        return keys_of

    def convolve(self, x: range, taps: Tensor, function: str = "identity") -> None:
        """In place: `function` of each column's last few values, weighted by its row of `taps`, oldest first."""
        require(taps.ndim == 2 and len(taps) == len(x) and taps.shape[1] > 0, "The convolution has another width")
        length = taps.shape[1]
        weights = self._vector(taps.T.flatten(), length * len(x))
        self._add(_Op.CONVOLVE, x, x, False, (self._state((length - 1) * len(x)), weights, length, _function(function)))

    def delta_rule(self, x: range, out: range, key_heads: int, gates: range, rates: Tensor, offsets: Tensor) -> None:
        """The gated delta rule (Yang et al., 2024) on queries, keys and values.

        `gates` holds b for each value head and then a. A head's state fades by `exp(rate * softplus(a + offset))`, and
        learns at `sigmoid(b)`.
        """
        value_heads, (key_width, rest) = len(rates), divmod(len(x) - len(out), 2 * key_heads)
        grouped = value_heads % key_heads == 0 and len(out) % value_heads == 0 and len(gates) == 2 * value_heads
        require(grouped and key_width > 0 and not rest, "The delta rule's heads do not match")
        self._require_reserved(gates)
        strip, value_width = 2 * self._panel, len(out) // value_heads  # as in recurrent.h
        state = self._state(value_heads * key_width * (value_width + -value_width % strip))
        vectors = self._vector(rates, value_heads), self._vector(offsets, value_heads)
        self._add(_Op.DELTA_RULE, x, out, False, (state, key_heads, key_width, value_heads, gates.start, *vectors))

    def route(
        self, scores: range, used: int, sigmoid: bool, normalized: bool, bias: Tensor | None, gains: Tensor
    ) -> Choices:
        """Choose the `used` experts with the highest softmax or sigmoid of their score, plus `bias`.

        Their weights leave out the bias, sum to 1 if `normalized`, and are then multiplied by their `gains`.
        """
        require(0 < used <= len(scores), "A token cannot use that many experts")
        out = self.columns(2 * used)  # its own, so that nothing else can put a number there
        fields = sigmoid, normalized, self._vector(bias, len(scores)), self._vector(gains, len(scores))
        self._add(_Op.ROUTE, scores, out, False, fields)
        return Choices(out, len(scores))

    def experts(
        self, x: range, out: range, choices: Choices, up: Panels, down: Panels, function: str, *, add: bool = False
    ) -> None:
        """The weighted sum of the chosen experts. Each matrix of the stack `up` is a gate above an up projection."""
        fits = len(x) == len(out) == up.depth == down.rows and up.rows == 2 * down.depth
        require(fits and up.count == down.count == choices.experts, "The experts have another shape")
        own = choices.experts, choices.columns.start, len(choices.columns) // 2, _function(function)
        self._add(_Op.EXPERTS, x, out, add, (*self._matrix(up), *self._matrix(down), *own))

    def run(
        self, work: Tensor, tokens: Sequence[Token] = (), caches: Sequence[Cache] = (), part: slice = slice(None)
    ) -> None:
        """`part` of the instructions. `tokens` has one for each row of `work`, a slot's together and in order."""
        is_matrix = work.is_cpu and work.dtype == torch.float32 and work.is_contiguous()
        require(is_matrix and work.shape[1:] == (self.width,) and len(work) > 0, "The work matrix has another shape")
        tokens = tokens or [Token(0, 0, 0)] * len(work)
        require(len(tokens) == len(work), "Each row of the work matrix needs a token")
        self._check(tokens, caches)
        if self._linked is None:
            code = torch.frombuffer(self._code.copy(), dtype=torch.uint8).view(len(self), -1)
            self._linked = code, Addresses(self._tensors)
        code, addresses = self._linked[0][part], self._linked[1]
        rows = [(*token, caches[token.slot].capacity if caches else 0) for token in tokens]
        table = torch.tensor(rows, dtype=torch.int64, device="cpu")
        memories = Addresses([tensor for cache in caches for tensor in (cache.data, cache.state)])
        cache_type = caches[0].data.dtype if caches else 0
        self.library.call("run", code, len(code), addresses, work, self.width, table, len(work), memories, cache_type)

    def _check(self, tokens: Sequence[Token], caches: Sequence[Cache]) -> None:
        ours = (tuple(self.planes), self.state_values, caches[0].data.dtype) if caches else None
        alike = all((cache.planes, len(cache.state), cache.data.dtype) == ours for cache in caches)
        require(alike, "A cache is another program's")
        for token in tokens:
            _check_within("id", token.id, self._limits["id"])
            _check_within("position", token.position, self._limits["position"])
            if self.planes or self.state_values or caches:
                _check_within("slot", token.slot, len(caches))
                _check_within("position", token.position, caches[token.slot].capacity)
        places = [(token.slot, token.position) for token in tokens]
        require(places == sorted(places), "Tokens must be in order")


def _function(name: str) -> int:
    require(name in _FUNCTIONS, f"The CPU decoder has no activation {name}")
    return _FUNCTIONS.index(name)


def _check_within(what: str, value: int, limit: int) -> None:
    if not 0 <= value < limit:
        raise ValueError(f"A token's {what} is outside 0 to {limit - 1}")
