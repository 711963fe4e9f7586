"""Values as bytes on the wire, and the one exchange that every collective is built from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowprec.kernels.convert import convert
from lowprec.kernels.dispatch import require

WIRE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8, "fp32": torch.float32}
BLOCK = 128


@dataclass(frozen=True)
class Wire:
    """A message is its values in `dtype`. In int8 it is an fp32 scale for each block, then the codes."""

    dtype: torch.dtype
    headroom: int = 1  # a power of two by which values are divided while they travel
    stochastic: bool = False  # how int8 codes are rounded

    def __post_init__(self) -> None:
        require(
            self.dtype in WIRE_DTYPES.values(),
            f"wire_dtype must be torch.bfloat16, torch.float16, torch.int8 or torch.float32, not {self.dtype!r}",
        )

    def nbytes(self, count: int) -> int:
        if self.dtype != torch.int8:
            return count * self.dtype.itemsize
        return 4 * -(-count // BLOCK) + count + -count % 4  # padded, so that the next message's scales are aligned

    def encode(self, values: Tensor, message: Tensor) -> None:
        count = values.numel()
        if count == 0:
            return
        values = values.reshape(-1) if self.headroom == 1 else values.reshape(-1) / self.headroom
        if self.dtype != torch.int8:
            convert(values, self.dtype, out=message.view(self.dtype))
            return
        blocks = values.new_zeros(-(-count // BLOCK), BLOCK, dtype=torch.float32)
        convert(values, torch.float32, out=blocks.view(-1)[:count])
        # An infinity or NaN makes its block's scale one too, so an overflow is never hidden.
        scales = (blocks.abs().amax(1, keepdim=True) / 127).clamp_(min=torch.finfo(torch.float32).tiny)
        blocks /= scales
        codes = blocks.add_(torch.rand_like(blocks)).floor_() if self.stochastic else blocks.round_()
        head, body = message[: scales.nbytes], message[scales.nbytes :].view(torch.int8)
        head.view(torch.float32).copy_(scales.view(-1))
        body.copy_(codes.nan_to_num_(0).clamp_(-127, 127).view(-1)[: len(body)])

    def decode(self, message: Tensor, count: int) -> Tensor:
        """The flat values, in fp32 or in a 16-bit dtype that holds them exactly."""
        if count == 0:
            return message.new_empty(0, dtype=torch.float32)
        if self.dtype != torch.int8:
            values = message.view(self.dtype)
        else:
            scales = message[: 4 * -(-count // BLOCK)].view(torch.float32)
            values = scales.new_zeros(len(scales) * BLOCK)
            values[:count] = message[scales.nbytes :][:count].view(torch.int8)
            values = values.view(-1, BLOCK).mul_(scales[:, None]).view(-1)[:count]
        return values if self.headroom == 1 else convert(values, torch.float32).mul_(self.headroom)


class Exchange:
    """Starts sending `pieces[r]` to each rank r, and receiving `counts[r]` values from it.

    It is an all_to_all_single of bytes, the one collective that every backend takes in uneven sizes.
    """

    def __init__(self, group: Any, pieces: Sequence[Tensor], counts: Sequence[int], wire: Wire) -> None:
        self._wire, self._counts, self._own_counts = wire, counts, [piece.numel() for piece in pieces]
        out_sizes, in_sizes = ([wire.nbytes(count) for count in side] for side in (self._own_counts, counts))
        outgoing, incoming = (pieces[0].new_empty(sum(sizes), dtype=torch.uint8) for sizes in (out_sizes, in_sizes))
        self._outgoing, self._incoming = outgoing.split(out_sizes), incoming.split(in_sizes)
        for rank, (piece, message) in enumerate(zip(pieces, self._outgoing, strict=True)):
            if rank and piece is pieces[0]:
                message.copy_(self._outgoing[0])
            else:
                wire.encode(piece, message)
        self._work = group.alltoall_base(incoming, outgoing, in_sizes, out_sizes)

    def sent(self, rank: int) -> Tensor:
        """The piece for `rank`, as that rank will read it."""
        return self._wire.decode(self._outgoing[rank], self._own_counts[rank])

    def received(self, rank: int) -> Tensor:
        self._work.wait()
        return self._wire.decode(self._incoming[rank], self._counts[rank])

    def receive_into(self, outputs: Sequence[Tensor]) -> None:
        for rank, output in enumerate(outputs):
            convert(self.received(rank).view(output.shape), output.dtype, out=output)
