"""`aggregate` of kernels/graph.py. One program owns each output, so nothing is atomic and every run is the same."""

import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.gpu.dtypes import narrow, run, widen
from lowprec.kernels.graph_axes import Axes

_NOWHERE = tl.constexpr(2**62)


@triton.jit
def _rows(data, index, p, live, width):  # type: ignore[no-untyped-def]
    if index is not None:
        p = tl.load(index + p, live, 0)
    return (data + p * width)[:, None]


@triton.jit
def _message(a, b, column, live, A_MOVES: tl.constexpr, B_MOVES: tl.constexpr, OP: tl.constexpr):  # type: ignore[no-untyped-def]
    x = widen(tl.load(a + column[None, :] * A_MOVES, live, 0))
    if OP != 4:  # the codes are the places in OPS
        y = widen(tl.load(b + column[None, :] * B_MOVES, live, 0))
        if OP == 0:
            x += y
        elif OP == 1:
            x -= y
        elif OP == 2:
            x *= y
        else:
            x = tl.div_rn(x, y)
    return tl.where(live, x, 0.0)


@triton.jit
def aggregate_kernel(  # type: ignore[no-untyped-def]
    a, a_index, b, b_index, out, out_index, chosen, offsets, starts, a_width, b_width, count, groups, terms, inner,
    A_MOVES: tl.constexpr, B_MOVES: tl.constexpr, SUMMED: tl.constexpr, OP: tl.constexpr, REDUCER: tl.constexpr,
    POSITIONS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    kept = 1 if SUMMED else inner
    blocks = (kept + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0).to(tl.int64)
    s, group = program // (groups * blocks), program // blocks % groups
    column = program % blocks * COLUMNS + tl.arange(0, COLUMNS)
    if offsets is not None:
        begin, end = tl.load(offsets + s), tl.load(offsets + s + 1)
    else:
        begin, end = s * POSITIONS, tl.minimum((s + 1) * POSITIONS, count)
    total = tl.zeros((POSITIONS, COLUMNS), tl.float32)
    place = tl.full((POSITIONS, COLUMNS), _NOWHERE, tl.int64)
    first = begin
    while first < end:
        p = first + tl.arange(0, POSITIONS)
        a_rows, b_rows = _rows(a, a_index, p, p < end, a_width), _rows(b, b_index, p, p < end, b_width)
        term = group * terms
        while term < (group + 1) * terms:
            x, y = a_rows + tl.load(starts + 2 * term), b_rows + tl.load(starts + 2 * term + 1)
            shift = tl.zeros((), tl.int64)
            while shift < (inner if SUMMED else 1):
                live = (p < end)[:, None] & (column + shift < inner)[None, :]
                message = _message(x, y, column + shift, live, A_MOVES, B_MOVES, OP)
                if REDUCER < 2:
                    total += message
                else:  # a min is the max of the negatives. The first of equals stays, and so does the first NaN.
                    message *= 1.0 if REDUCER == 2 else -1.0
                    wins = live & ((place == _NOWHERE) | (~(message <= total) & (total == total)))
                    total, place = tl.where(wins, message, total), tl.where(wins, p[:, None], place)
                shift += COLUMNS
            term += 1
        first += POSITIONS
    if SUMMED:
        total = tl.broadcast_to(tl.sum(total, 1)[:, None], (POSITIONS, COLUMNS))
    within = group * kept + column
    if offsets is None:
        edge = begin + tl.arange(0, POSITIONS)
        into = _rows(out, out_index, edge, edge < end, groups * kept) + within[None, :]
        tl.store(into, narrow(total, out, 0, False), (edge < end)[:, None] & (column < kept)[None, :])
    else:
        if REDUCER < 2:
            result = tl.sum(total, 0)
            if REDUCER == 1:
                result = result / tl.maximum(end - begin, 1).to(tl.float32)
        else:
            nan = total != total
            peak = tl.max(tl.where((place == _NOWHERE) | nan, float("-inf"), total), 0)
            best = tl.where(tl.max(nan.to(tl.int32), 0)[None, :] > 0, nan, total == peak[None, :])
            winner = tl.min(tl.where(best, place, _NOWHERE), 0)
            result = tl.sum(tl.where(place == winner[None, :], total * (1.0 if REDUCER == 2 else -1.0), 0.0), 0)
            tl.store(chosen + s * groups * kept + within, tl.where(winner == _NOWHERE, -1, winner), column < kept)
        tl.store(out + s * groups * kept + within, narrow(result, out, 0, False), column < kept)


def launch(
    a: Tensor,
    a_index: Tensor | None,
    b: Tensor,
    b_index: Tensor | None,
    out: Tensor,
    out_index: Tensor | None,
    chosen: Tensor | None,
    offsets: Tensor | None,
    axes: Axes,
    op: int,
    reducer: int,
) -> None:
    groups, terms, _ = axes.starts.shape
    columns = min(triton.next_power_of_2(axes.inner), 128)
    positions = 1024 // columns
    if offsets is not None:  # about the mean degree, so that few lanes idle
        edges = len(a if a_index is None else a_index)
        positions = min(positions, max(4, triton.next_power_of_2(edges // len(out))))
    programs = triton.cdiv(len(out), positions) if offsets is None else len(out)
    run(
        aggregate_kernel,
        (programs * groups * (1 if axes.summed else triton.cdiv(axes.inner, columns)),),
        *(a, a_index, b, b_index, out, out_index, chosen, offsets, axes.starts),
        *(a.shape[1:].numel(), b.shape[1:].numel(), len(out), groups, terms, axes.inner),
        A_MOVES=int(axes.a_moves),
        B_MOVES=int(axes.b_moves),
        SUMMED=axes.summed,
        OP=op,
        REDUCER=reducer,
        POSITIONS=positions,
        COLUMNS=columns,
    )
