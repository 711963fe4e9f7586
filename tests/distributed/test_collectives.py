"""Every rank can make every rank's input from a seed, and so knows the answer without a collective."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel

from lowprec import distributed as ours
from lowprec.distributed import reductions
from lowprec.distributed.wire import Wire

WIRES = [torch.bfloat16, torch.float16, torch.int8, torch.float32]


def values(*shape, seed):
    """Not contiguous, where the shape allows."""
    x = torch.randn(shape[::-1], generator=torch.Generator().manual_seed(seed))
    return x.permute(tuple(reversed(range(x.ndim))))


def assert_arrived(got, sent, wire):
    if wire == torch.int8:
        assert got.shape == sent.shape and (sent.numel() == 0 or (got - sent).abs().max() <= sent.abs().max() / 253)
    else:
        assert torch.equal(got, sent.to(wire).float())


def finish(work, asynchronous):
    if asynchronous:
        dist.barrier()  # the caller's own collectives may come in between
        assert work.wait() and work.is_completed() and isinstance(work.get_future().wait(), list)
    else:
        assert work is None


def _moves():
    rank, size, chance = dist.get_rank(), dist.get_world_size(), random.Random(0)
    for wire, asynchronous, tail in itertools.product(WIRES, (False, True), [(), (3, 43), (0,)]):
        rows = [[chance.choice([0, 1, 2, 7]) for _ in range(size)] for _ in range(size)]
        sent = [[values(rows[a][b], *tail, seed=a * size + b) for b in range(size)] for a in range(size)]
        options = {"async_op": asynchronous, "wire_dtype": wire}
        mine = [sent[a][rank] for a in range(size)]

        outputs = [torch.empty_like(x) for x in mine]
        finish(ours.all_to_all(outputs, sent[rank], **options), asynchronous)
        single, splits = torch.empty_like(torch.cat(mine)), [len(x) for x in mine]
        finish(ours.all_to_all_single(single, torch.cat(sent[rank]), splits, rows[rank], **options), asynchronous)
        gathered = [torch.empty_like(row[0]) for row in sent]
        finish(ours.all_gather(gathered, sent[rank][0], **options), asynchronous)
        assert torch.equal(single, torch.cat(outputs))
        for a in range(size):
            assert_arrived(outputs[a], mine[a], wire)
            assert_arrived(gathered[a], sent[a][0], wire)

        parts = [[values(rows[0][b], *tail, seed=a * size + b) for b in range(size)] for a in range(size)]
        total = torch.empty_like(parts[0][rank])
        finish(ours.reduce_scatter(total, parts[rank], **options), asynchronous)
        if wire == torch.int8:
            torch.testing.assert_close(total, sum(row[rank] for row in parts), atol=0.02 * size, rtol=0)
        else:
            expected = sum(row[rank].to(wire).double() for row in parts)
            torch.testing.assert_close(total.double(), expected, atol=1e-6, rtol=1e-6)
    even = torch.empty(size, 2)
    ours.all_to_all_single(even, torch.full((size, 2), float(rank)))
    assert even[:, 0].tolist() == list(range(size))


def _all_reduce():
    rank, size, results = dist.get_rank(), dist.get_world_size(), []
    exact = {
        ReduceOp.SUM: lambda x: x.sum(0),
        ReduceOp.AVG: lambda x: x.mean(0),
        ReduceOp.MAX: lambda x: x.amax(0),
        ReduceOp.MIN: lambda x: x.amin(0),
    }
    bounds = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.int8: 1 / 254, torch.float32: 2**-23}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reductions, "_CPU_SLICE", 200)  # so that the largest is several slices
        cases = itertools.product(WIRES, [(), (0, 3), (2,), (37, 61)], (False, True))
        for (wire, shape, asynchronous), op in zip(cases, itertools.cycle([*exact, ReduceOp.SUM])):
            inputs = torch.stack([values(*shape, seed=other) for other in range(size)]).double()
            x = values(*shape, seed=rank)
            finish(ours.all_reduce(x, op, async_op=asynchronous, wire_dtype=wire), asynchronous)
            if x.numel():
                assert (x - exact[op](inputs)).abs().max() <= 2 * size * bounds[wire] * inputs.abs().max()
            results.append(x.tolist())
    small = torch.tensor([256.0 if rank == 0 else 1.0])  # in bf16, 256 + 1 + 1 is 256
    ours.all_reduce(small)
    large = torch.full((5,), 64_000.0)
    ours.all_reduce(large, wire_dtype=torch.float16)
    assert large.tolist() == [64_000.0 * size] * 5 and (size != 3 or small.item() == 258)
    for wire in WIRES:
        spoiled = torch.tensor([1.0, torch.inf if rank == 1 else 1.0])
        ours.all_reduce(spoiled, wire_dtype=wire)
        assert not spoiled[1].isfinite()
    return results


@pytest.mark.parametrize("size", [2, 3])
def test_uneven_and_empty_pieces_arrive_rounded_once(ranks, size):
    ranks(size)(_moves)


@pytest.mark.parametrize("size", [2, 3])
def test_all_reduce_sums_in_fp32_to_the_same_bits_everywhere(ranks, size):
    first, *others = ranks(size)(_all_reduce)
    assert all(other == first for other in others)


def _subgroup_and_mistakes():
    group, x = dist.new_group([0, 2]), torch.ones(3)
    if work := ours.all_reduce(x, group=group, async_op=True):
        work.wait()
    for call, message in [
        (lambda: ours.all_reduce(x, wire_dtype=torch.int16), "wire_dtype must be"),
        (lambda: ours.all_reduce(x.long()), "torch.int64"),
        (lambda: ours.all_reduce(x, ReduceOp.BAND), "op must be"),
        (lambda: ours.all_gather([x], x), "each of 3 ranks"),
        (lambda: ours.all_to_all_single(torch.ones(4), torch.ones(4)), "Cannot split 4 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    return x[0].item()


def test_a_subgroup_and_mistakes(ranks):
    assert ranks(3)(_subgroup_and_mistakes) == [2, 1, 2]


def _mean_gradient(wire, scale, steps):
    """The gradient of each weight is a rank's input. Its smallest values are far below one int8 step."""
    inputs = [values(1, 300, seed=rank) * torch.logspace(-4, 0, 100).repeat(3) * scale for rank in range(2)]
    layers = torch.nn.Linear(300, 1)
    model = DistributedDataParallel(layers)
    ours.compress_gradients(model, wire)
    model(inputs[0] * torch.inf).sum().backward()  # an overflow must leave no trace
    model.zero_grad()
    total = 0
    for _ in range(steps):
        model(inputs[dist.get_rank()]).sum().backward()
        total += layers.weight.grad.double() / steps
        model.zero_grad()
    return float((total - (inputs[0] + inputs[1]) / 2).abs().max()) / scale


@pytest.mark.parametrize(
    ("wire", "scale", "steps", "bound"),
    [(torch.bfloat16, 1, 1, 2**-6), (torch.float16, 4e4, 1, 2**-9), (torch.int8, 1, 60, 4e-4)],
)
def test_compress_gradients_averages_without_overflow_or_bias(ranks, wire, scale, steps, bound):
    first, second = ranks(2)(_mean_gradient, wire, scale, steps)
    assert first == second and 0 < first < bound


@given(st.integers(1, 700), st.integers(-30, 30), st.integers(0, 99))
def test_int8_is_within_half_a_step_of_each_block(count, exponent, seed):
    wire, x = Wire(torch.int8), values(count, seed=seed) * 10.0**exponent
    message = torch.empty(wire.nbytes(count), dtype=torch.uint8)
    wire.encode(x, message)
    for got, block in zip(wire.decode(message, count).split(128), x.split(128), strict=True):
        assert (got - block).abs().max() <= block.abs().max() / 253.9


def test_stochastic_int8_is_unbiased_and_a_block_costs_132_bytes():
    wire, x = Wire(torch.int8, stochastic=True), torch.tensor([127.0, *[0.1] * 127]).repeat(500)
    message = torch.empty(132 * 500, dtype=torch.uint8)
    assert wire.nbytes(len(x)) == len(message)
    torch.manual_seed(0)
    wire.encode(x, message)
    assert wire.decode(message, len(x)).view(-1, 128)[:, 1:].mean() == pytest.approx(0.1, abs=0.005)
