"""AdamW on many tensors in one launch. A table gives their addresses, so nothing waits for the GPU."""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.adamw_state import STATE_BLOCK, STREAMS, Numbers, Slot
from lowprec.kernels.gpu.dtypes import narrow, random_bits, run, uniform, widen
from lowprec.precision.kinds import kind_of

_TENSORS = 128  # a launch
_BLOCKS = 16  # of 128 elements, a program
_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.int16, torch.int8: tl.int8}
_STATE_BLOCK = tl.constexpr(STATE_BLOCK)
_FIRST_STREAM, _SECOND_STREAM, _CARRY_STREAM = (tl.constexpr(factor % 2**32) for factor in STREAMS[1:])


@triton.jit
def _address(entry: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(entry).to(tl.pointer_type(TYPE))
    if ALIGNED:  # without which the loads would be one element wide
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _power(code: tl.tensor, FOURTH: tl.constexpr) -> tl.tensor:
    square = code * code
    if FOURTH:
        square = square * square
    return square


@triton.jit
def _compress(size, bits, TOP: tl.constexpr, FOURTH: tl.constexpr, ROUNDING: tl.constexpr):  # type: ignore[no-untyped-def]
    """As `compress_moment`: each row's codes for magnitudes, and its scale."""
    scale = tl.maximum(tl.max(size, 1), 1e-37)
    target = size * (1 / scale)[:, None] * (TOP**4 if FOURTH else TOP**2)
    root = tl.sqrt(target)
    if FOURTH:
        root = tl.sqrt(root)
    below = tl.minimum(tl.floor(root), TOP - 1)
    low, high = _power(below, FOURTH), _power(below + 1, FOURTH)
    draw = uniform(bits) if ROUNDING else 0.5
    return below + (draw * (high - low) < target - low).to(tl.float32), scale


@triton.jit
def adamw_kernel(  # type: ignore[no-untyped-def]
    table, grad_scale, gain1, gain2, step_size, inverse_root, eps, decay,
    WEIGHT: tl.constexpr, STATE: tl.constexpr, ROUNDING: tl.constexpr, KAHAN: tl.constexpr, ALIGNED: tl.constexpr,
    TENSORS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    which = tl.sum((tl.load(table + tl.arange(0, TENSORS)) <= program).to(tl.int32)) - 1
    entry = table + TENSORS + 11 * which
    weight, grad = _address(entry, WEIGHT, ALIGNED), _address(entry + 1, WEIGHT, ALIGNED)
    first, second = _address(entry + 2, STATE, ALIGNED), _address(entry + 3, STATE, ALIGNED)
    rows, width = tl.load(entry + 7), tl.load(entry + 8)
    if ALIGNED:
        width = tl.multiple_of(width, 16)
    block = (program - tl.load(table + which)) * BLOCKS + tl.arange(0, BLOCKS)
    if tl.int8 == STATE:  # blocks do not cross rows
        across = (width + _STATE_BLOCK - 1) // _STATE_BLOCK
        row, column = block // across, (block % across * _STATE_BLOCK)[:, None] + tl.arange(0, _STATE_BLOCK)[None, :]
        index, live = (row * width)[:, None] + column, (row < rows)[:, None] & (column < width)
    else:
        index = (block * _STATE_BLOCK)[:, None] + tl.arange(0, _STATE_BLOCK)[None, :]
        live = index < width

    w, g = widen(tl.load(weight + index, live, 0)), widen(tl.load(grad + index, live, 0)) * grad_scale
    m, v = tl.load(first + index, live, 0), tl.load(second + index, live, 0)
    if tl.int8 == STATE:
        m_scale, v_scale = (
            _address(entry + 4, tl.float32, False) + block,
            _address(entry + 5, tl.float32, False) + block,
        )
        code = m.to(tl.float32) * (1 / 127)
        m = code * tl.abs(code) * tl.load(m_scale, row < rows, 0)[:, None]
        v = _power((v.to(tl.int32) & 255).to(tl.float32) * (1 / 255), True) * tl.load(v_scale, row < rows, 0)[:, None]
    else:
        m, v = widen(m), widen(v)
    m, v = m + (g - m) * gain1, v + (g * g - v) * gain2
    change = -step_size * m / (tl.sqrt_rn(v) * inverse_root + eps) - decay * w

    bits = random_bits(tl.load(entry + 10), tl.load(entry + 9) + index)
    if KAHAN:
        carry = _address(entry + 6, tl.int16, ALIGNED)
        change += widen(tl.load(carry + index, live, 0))
    stored = narrow(w + change, weight, bits, ROUNDING)
    if KAHAN:
        tl.store(carry + index, narrow(change - (widen(stored) - w), carry, bits * _CARRY_STREAM, ROUNDING), live)
    tl.store(weight + index, stored, live)
    if tl.int8 == STATE:
        m_code, m_top = _compress(tl.abs(m), bits * _FIRST_STREAM, 127.0, False, ROUNDING)
        v_code, v_top = _compress(v, bits * _SECOND_STREAM, 255.0, True, ROUNDING)
        tl.store(first + index, tl.where(m < 0, -m_code, m_code).to(tl.int32).to(tl.int8), live)
        tl.store(second + index, tl.maximum(v_code.to(tl.int32), (v > 0).to(tl.int32)).to(tl.int8), live)
        tl.debug_barrier()  # every warp has read the scales before one overwrites them
        tl.store(m_scale, m_top, row < rows)
        tl.store(v_scale, v_top, row < rows)
    else:
        tl.store(first + index, narrow(m, first, bits * _FIRST_STREAM, ROUNDING), live)
        tl.store(second + index, narrow(v, second, bits * _SECOND_STREAM, ROUNDING), live)


def update(slots: Sequence[Slot], stochastic: bool, numbers: Numbers) -> None:
    """One launch for each 128 tensors of a kind."""
    kinds: dict[tuple[torch.device, torch.dtype, torch.dtype, bool, bool], list[list[int]]] = {}
    for slot in slots:
        tensors: Sequence[Tensor | None] = slot[:7]
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        width = slot.weight.numel() if slot.first_scale is None else slot.weight.shape[-1]
        aligned = not any(value % 16 for value in (*addresses, width))
        kind = (slot.weight.device, slot.weight.dtype, slot.first.dtype, slot.carry is not None, aligned)
        kinds.setdefault(kind, []).append([*addresses, slot.weight.numel() // width, width, slot.offset, slot.key])
    for (device, weight, state, kahan, aligned), entries in kinds.items():
        constants = {"WEIGHT": _TYPES[weight], "STATE": _TYPES[state], "KAHAN": kahan, "ALIGNED": aligned}
        constants |= {"ROUNDING": int(stochastic), "TENSORS": _TENSORS, "BLOCKS": _BLOCKS}
        for start in range(0, len(entries), _TENSORS):
            part = entries[start : start + _TENSORS]
            programs = (triton.cdiv(rows * triton.cdiv(width, STATE_BLOCK), _BLOCKS) for *_, rows, width, _, _ in part)
            starts = [0, *itertools.accumulate(programs)]
            cells = (starts + starts[-1:] * _TENSORS)[:_TENSORS] + [cell for entry in part for cell in entry]
            table = torch.tensor(cells, dtype=torch.int64, device="cpu")
            table = table.pin_memory() if kind_of(device).own_memory else table
            run(adamw_kernel, (starts[-1],), table.to(device, non_blocking=True), *numbers, **constants)
    torch.autograd.graph.increment_version([slot.weight for slot in slots])
