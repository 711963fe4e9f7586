"""A decoder's layers as a list of instructions, which cpu/src/decode.cpp runs in one call.

Instructions read and write ranges of columns in a work matrix, which has a row of fp32 for each token. Every size is
checked as an instruction is added, and every token before a run, so that nothing takes the kernel out of bounds.
"""

import enum
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from lowprec.kernels.cpu.library import Addresses, Library
from lowprec.kernels.dispatch import require
from lowprec.kernels.panels import Panels, panel_rows

_INSTRUCTION = struct.Struct("<12q2d")


class _Op(enum.IntEnum):
    LOOKUP, NORM, PROJECT, ACTIVATE, ATTEND = range(5)


class Cache:
    """The keys and values of `slots` sequences of up to `capacity` tokens, which begin as those of `older`."""

    def __init__(
        self, program: "Program", dtype: torch.dtype, slots: int, capacity: int, older: "Cache | None" = None
    ) -> None:
        require(dtype in (torch.bfloat16, torch.float16), "The cache holds 16-bit values")
        panel, (heads, width) = panel_rows(program.library), program.heads
        self.slots, self.capacity = slots, capacity + -capacity % panel
        shape = (program.layers, slots, heads, 2, self.capacity * (width + -width % panel))
        self.data = torch.zeros(shape, dtype=dtype, device="cpu")
        if older:
            self.data[:, : older.slots, ..., : older.data.shape[-1]] = older.data


class Program:
    def __init__(self, library: Library) -> None:
        self.library, self.width = library, 0
        self.layers, self.heads = 0, (0, 0)  # the cache's layers, and its key heads with their width
        self._angles = (0, 0)  # how many tables attention reads, and their width
        self._tensors: list[Tensor | None] = [None]
        self._code = bytearray()
        self._limits = [2**62, 2**62]  # on ids and on positions
        self._linked: tuple[Tensor, Addresses] | None = None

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
        self._limits[by_position] = min(self._limits[by_position], table.rows)
        self._add(_Op.LOOKUP, out, out, by_position, (*self._matrix(table), by_position), scale)

    def norm(
        self, x: range, out: range, gain: Tensor, eps: float, bias: Tensor | None = None, *, add: bool = False
    ) -> None:
        """RMS norm, or with a `bias` layer norm, of each run of `len(gain)` columns."""
        width = len(gain)
        require(len(x) == len(out) and len(x) % width == 0, "The norm has another width")
        fields = self._vector(gain, width), self._vector(bias, width), width, bias is not None
        self._add(_Op.NORM, x, out, add, fields, limit=eps)

    def project(self, x: range, out: range, matrix: Panels, bias: Tensor | None = None, *, add: bool = False) -> None:
        require((matrix.rows, matrix.depth) == (len(out), len(x)), "The matrix has another shape")
        self._add(_Op.PROJECT, x, out, add, self._matrix(matrix, bias))

    def activate(self, x: range, out: range, gelu: bool) -> None:
        """SiLU or GELU of `x`; if `x` is twice as wide as `out`, of its first half, times its second."""
        require(len(x) in (len(out), 2 * len(out)), "The activation has another width")
        self._add(_Op.ACTIVATE, x, out, False, (gelu,))

    def attend(
        self, x: range, out: range, width: int, scale: float, cap: float, window: int, angles: int, turned: int
    ) -> None:
        """Causal attention on queries, keys and values, in heads of `width`, over the last `window` keys (0: all).

        The first `turned` values of each query and key rotate by table `angles`.
        """
        heads = (len(x) - len(out)) // (2 * width)
        fits = heads > 0 and len(x) == len(out) + 2 * heads * width and len(out) % (heads * width) == 0
        fits = fits and 0 <= turned <= width and turned % 2 == 0 and min(window, angles) >= 0
        alike = not self.layers or (self.heads, self._angles[1]) == ((heads, width), turned)
        require(fits and alike, "The attention heads do not match")
        self._add(_Op.ATTEND, x, out, False, (self.layers, heads, width, window, angles, turned), scale, cap)
        self.layers, self.heads = self.layers + 1, (heads, width)
        self._angles = max(self._angles[0], angles + 1), turned

    def run(
        self,
        work: Tensor,
        tokens: Sequence[tuple[int, int, int]] = (),
        cache: Cache | None = None,
        angles: Tensor | None = None,
    ) -> None:
        """`tokens` has (id, position, slot) for each row of `work`, with a slot's tokens together and in order.

        `angles` is fp32 [table, position, cosines and sines].
        """
        fits = work.is_cpu and work.dtype == torch.float32 and work.is_contiguous() and work.shape[1:] == (self.width,)
        require(fits, "The work matrix has another width")
        limits, attention = [*self._limits, 2**62], (None, 0, 0, 0, None)
        if self.layers:
            if cache is None or angles is None:
                raise ValueError("Attention needs a cache and angles")
            shape = (self._angles[0], cache.capacity, self._angles[1])
            require(angles.shape == shape and angles.dtype == work.dtype and angles.is_contiguous(), "Wrong angles")
            require(cache.data.shape[::2][:2] == (self.layers, self.heads[0]), "The cache is another program's")
            limits[1:] = min(limits[1], cache.capacity), cache.slots
            attention = (cache.data, cache.data.dtype, cache.slots, cache.capacity, angles)  # type: ignore[assignment]
        tokens = tokens or [(0, 0, 0)] * len(work)
        require(len(tokens) == len(work), "Each row of the work matrix needs a token")
        for values, limit, what in zip(zip(*tokens, strict=True), limits, ("id", "position", "slot"), strict=False):
            require(min(values) >= 0 and max(values) < limit, f"A token's {what} is outside 0 to {limit - 1}")
        ordered = (a[2] < b[2] or (a[2] == b[2] and a[1] <= b[1]) for a, b in zip(tokens, tokens[1:], strict=False))
        require(all(ordered), "Tokens must be in order")
        if self._linked is None:
            self._linked = torch.frombuffer(self._code.copy(), dtype=torch.uint8), Addresses(self._tensors)
        (code, addresses), table = self._linked, torch.tensor(tokens, dtype=torch.int64, device="cpu")
        length = len(code) // _INSTRUCTION.size
        self.library.call("run", code, length, addresses, work, self.width, table, len(work), *attention)
