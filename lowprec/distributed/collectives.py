"""torch.distributed's collectives with a `wire_dtype`. Tensors are fp32, bf16 or fp16, of any shape and strides."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from lowprec.distributed.reductions import combiner, reduce_everywhere, reduce_pieces, summing_wire
from lowprec.distributed.wire import Exchange, Wire
from lowprec.distributed.work import Work, launch
from lowprec.kernels.dispatch import require

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def _joined(group: Any, *tensors: Tensor) -> Any:
    """The group to use, or None on a rank that is not in it."""
    for tensor in tensors:
        require(
            tensor.dtype in _FLOATS,
            f"Only fp32, bf16 and fp16 are compressed; use torch's collective for {tensor.dtype}",
        )
    return None if dist.get_rank(group) < 0 else group or dist.group.WORLD


def _require_one_each(group: Any, **lists: Sequence[Any]) -> None:
    for name, items in lists.items():
        require(len(items) == group.size(), f"{name} must have an entry for each of {group.size()} ranks")


def _require_same_size(sent: Tensor, received: Tensor) -> None:
    require(
        sent.numel() == received.numel(),
        f"This rank sends itself {sent.numel()} values, and its output has room for {received.numel()}",
    )


def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Any = None,
    async_op: bool = False,
    wire_dtype: torch.dtype = torch.bfloat16,
) -> Work | None:
    """Send each rank its input, and receive an output from each. Sizes may differ."""
    outputs, inputs, wire = list(output_tensor_list), list(input_tensor_list), Wire(wire_dtype)
    if (group := _joined(group, *outputs, *inputs)) is None:
        return None
    _require_one_each(group, **{"The output list": outputs, "The input list": inputs})
    _require_same_size(inputs[group.rank()], outputs[group.rank()])
    counts = [output.numel() for output in outputs]
    return launch(lambda on: Exchange(on, inputs, counts, wire).receive_into(outputs), outputs, group, async_op)


def all_gather(
    tensor_list: Sequence[Tensor],
    tensor: Tensor,
    group: Any = None,
    async_op: bool = False,
    wire_dtype: torch.dtype = torch.bfloat16,
) -> Work | None:
    """Fill `tensor_list` with each rank's `tensor`, rounded alike on all. Sizes may differ."""
    return all_to_all(tensor_list, [tensor] * len(tensor_list), group, async_op, wire_dtype)


def _rows(tensor: Tensor, sizes: Sequence[int] | None, ranks: int) -> tuple[Tensor, ...]:
    rows = len(tensor := torch.atleast_1d(tensor.detach()))
    sizes = [rows // ranks] * ranks if sizes is None or len(sizes) == 0 else [int(size) for size in sizes]
    require(len(sizes) == ranks and sum(sizes) == rows, f"Cannot split {rows} rows among {ranks} ranks as {sizes}")
    return tensor.split(sizes)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Any = None,
    async_op: bool = False,
    wire_dtype: torch.dtype = torch.bfloat16,
) -> Work | None:
    """`all_to_all` on the rows of one tensor, split evenly unless the sizes are given."""
    wire = Wire(wire_dtype)
    if (group := _joined(group, output, input)) is None:
        return None
    outputs, inputs = _rows(output, output_split_sizes, group.size()), _rows(input, input_split_sizes, group.size())
    _require_same_size(inputs[group.rank()], outputs[group.rank()])
    counts = [rows.numel() for rows in outputs]
    return launch(lambda on: Exchange(on, inputs, counts, wire).receive_into(outputs), [output], group, async_op)


def all_reduce(
    tensor: Tensor,
    op: Any = ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    wire_dtype: torch.dtype = torch.bfloat16,
) -> Work | None:
    """Reduce in fp32, in place. Each input is rounded once and so is the result, to the same bits on every rank."""
    combiner(op)
    if (group := _joined(group, tensor)) is None:
        return None
    wire = summing_wire(wire_dtype, tensor, group.size())
    return launch(lambda on: reduce_everywhere(on, tensor, op, wire), [tensor], group, async_op)


def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: Any = ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    wire_dtype: torch.dtype = torch.bfloat16,
) -> Work | None:
    """Reduce every rank's `input_list[r]` in fp32 into rank r's `output`. Sizes may differ."""
    combiner(op)
    inputs = list(input_list)
    if (group := _joined(group, output, *inputs)) is None:
        return None
    _require_one_each(group, input_list=inputs)
    _require_same_size(inputs[group.rank()], output)
    wire = summing_wire(wire_dtype, inputs[0], group.size())
    return launch(lambda on: reduce_pieces(on, output, inputs, op, wire), [output], group, async_op)
