"""The fused update, the table and the optimizer, against float64 and torch's own EmbeddingBag."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lowprec.kernels.random import make_key, random_bits
from lowprec.kernels.rounding import round_to
from lowprec.optim import RowwiseAdagrad
from lowprec.sparse import EmbeddingBag, rowwise_adagrad_
from tests.numbers import DTYPES, HALVES, assert_rounded_once, error, randn, same_bits, threads


def updated(weight, grad, indices, lengths, device="cpu", **settings):
    weight, state = weight.to(device, copy=True), torch.zeros(len(weight), device=device)
    batch = (torch.as_tensor(x).to(device) for x in (grad, indices, lengths))
    rowwise_adagrad_(weight, state, *batch, **{"lr": 0.1, "eps": 1e-3, "seed": 1} | settings)
    return weight.cpu(), state.cpu()


def exact(weight, grads, indices, lr=0.1, eps=1e-3):
    """One gradient for each index."""
    weight, state = weight.detach().double(), torch.zeros(len(weight), dtype=torch.float64)
    for g, i in zip(grads.double(), indices, strict=True):
        state[i] += g.square().mean()
        weight[i] -= lr * g / (state[i].sqrt() + eps)
    return weight, state


def test_worked_values(device):
    grad = torch.tensor([[3.0, 4.0], [0, 0]])
    weight, state = updated(torch.zeros(3, 2), grad, [1, 1, 2], [2, 1], device, lr=1, eps=0)
    assert state.tolist() == [0, 25, 0]
    torch.testing.assert_close(weight, torch.tensor([[0, 0], [-1.4485282, -1.9313710], [0, 0]]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_against_float64(device, dtype, rounding):
    lengths = torch.tensor([0, 3, 1, 0, 17, 0], dtype=torch.int32)
    indices = (torch.arange(21, dtype=torch.int32) * 5) % 6
    for width, grad_dtype in [(1, dtype), (37, torch.float32), (64, dtype)]:
        start, grad = randn(7, width, dtype=dtype), randn(6, width, dtype=grad_dtype)
        weight, state = updated(start, grad, indices, lengths, device, rounding=rounding)
        expected = exact(start, grad.repeat_interleave(lengths, 0), indices)
        assert error(weight, expected[0]) < 2 * torch.finfo(dtype).eps and error(state, expected[1]) < 1e-6
        assert torch.equal(weight[6], start[6])


def check_bits(device):
    """With gradients of ±1 and lr a power of two, nothing is inexact but the rounding."""
    for dtype in HALVES:
        start = (randn(4, 43) * torch.logspace(-8, 4, 43)).to(dtype)
        start[:, :5] = torch.tensor([torch.inf, torch.nan, 0, torch.finfo(dtype).max, -torch.finfo(dtype).max])
        grad, indices = randn(3, 43).sign(), torch.tensor([2, 0, 3])
        key = make_key(1, 5)
        bits = random_bits(key, indices + (torch.arange(3) << 32))[:, None] * (random_bits(~key, torch.arange(43)) | 1)
        for lr in (2.0**-26, 2.0**-12, 8.0, 32.0):
            expected = round_to(start[indices].float() - lr * grad, dtype, "stochastic", bits & 0xFFFFFFFF)
            assert same_bits(
                updated(start, grad, indices, [1, 1, 1], device, lr=lr, eps=0, step=5)[0][indices], expected
            )


def test_random_bits_are_the_same_everywhere(device):
    check_bits(device)


def test_every_kernel_set(kernels):
    check_bits("cpu")
    for dtype in DTYPES:
        test_against_float64("cpu", dtype, "nearest")


@pytest.mark.parametrize(("dtype", "value", "lr"), [(HALVES[0], 1, 1e-3), (HALVES[1], -1, 1e-4), (HALVES[1], 0, 1e-8)])
def test_small_updates_are_kept_in_expectation(dtype, value, lr):
    start, indices = torch.full((1000, 64), value, dtype=dtype), torch.arange(1000).repeat(50)
    arguments = (start, torch.ones(1, 64), indices, [len(indices)])
    moved = value - updated(*arguments, lr=lr, eps=0)[0].double()
    assert moved.mean() == pytest.approx(lr * sum(n**-0.5 for n in range(1, 51)), rel=0.01)
    assert (torch.corrcoef(moved.T) - torch.eye(64)).abs().mean() < 0.04  # columns round independently
    assert torch.equal(updated(*arguments, lr=lr, eps=0, rounding="nearest")[0], start)


def test_any_thread_count_and_several_callers():
    indices = torch.randint(300, (20_000,), generator=torch.Generator().manual_seed(0))
    arguments = (randn(300, 40, dtype=torch.float16), randn(200, 40), indices, [100] * 200)
    with threads(1):
        alone = updated(*arguments)
    with threads(3), ThreadPoolExecutor(3) as pool:
        results = [updated(*arguments), *pool.map(lambda _: updated(*arguments), range(6))]
    assert all(all(map(torch.equal, result, alone)) for result in results)


@given(st.lists(st.lists(st.integers(0, 40), max_size=25), max_size=6), st.integers(1, 40))
def test_any_bags(bags, width):
    indices, lengths = (torch.tensor(x, dtype=torch.int64) for x in (sum(bags, []), list(map(len, bags))))
    start, grad = randn(41, width), randn(len(bags), width)
    expected = exact(start, grad.repeat_interleave(lengths, 0), indices)[0]
    assert error(updated(start, grad, indices, lengths)[0], expected) < 1e-6


@pytest.mark.parametrize(
    ("indices", "lengths", "dtype", "cause"),
    [
        ([0, 3], [1, 1], torch.float16, "holds 3"),
        ([0, -1], [1, 1], torch.float16, "holds -1"),
        ([0, 1], [1, 0], torch.float16, "add up to 1"),
        ([0, 1], [3, -1], torch.float16, "from 0 to 2"),
        ([0, 1], [2], torch.float16, "a row for each bag"),
        ([0.0, 1.0], [1, 1], torch.float16, "int32 or int64"),
        ([0, 1], [1, 1], torch.bfloat16, "the table's dtype"),
    ],
)
def test_mistakes_change_nothing(device, indices, lengths, dtype, cause):
    weight, state = torch.zeros(3, 4, dtype=torch.float16, device=device), torch.zeros(3, device=device)
    batch = (x.to(device) for x in (torch.ones(2, 4, dtype=dtype), torch.tensor(indices), torch.tensor(lengths)))
    with pytest.raises((ValueError, IndexError), match=cause):
        rowwise_adagrad_(weight, state, *batch, lr=1, eps=0)
    assert not weight.any() and not state.any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("mode", "weighted", "padding"), [("sum", False, None), ("mean", False, 2), ("sum", True, 2)])
def test_table_is_torchs_with_the_update(device, dtype, mode, weighted, padding):
    table = EmbeddingBag(6, 19, mode=mode, lr=0.1, eps=1e-3, padding_idx=padding, dtype=dtype, device=device)
    start = table.weight.detach().cpu().double()
    indices, offsets = torch.tensor([1, 2, 1, 4, 0, 1]), torch.tensor([0, 3, 3])
    scales = randn(6, dtype=dtype).to(device).requires_grad_() if weighted else None
    wide = scales.detach().cpu().double().requires_grad_() if weighted else None
    rows, kept = start[indices].requires_grad_(), indices != padding if padding else torch.ones(6, dtype=torch.bool)
    expected = nn.functional.embedding_bag(
        torch.arange(6), rows, offsets, mode=mode, per_sample_weights=wide, padding_idx=padding and 1
    )
    out, grad = table(indices.to(device), offsets.to(device), scales), randn(3, 19, dtype=dtype)
    assert_rounded_once(out.cpu(), expected)
    out.backward(grad.to(device))
    expected.backward(grad.double())
    assert table.weight.grad is None
    assert error(table.weight.cpu(), exact(start, rows.grad[kept], indices[kept])[0]) < 2 * torch.finfo(dtype).eps
    if weighted:
        assert_rounded_once(scales.grad.cpu(), wide.grad)


def test_table_resumes_exactly_and_keeps_fp32_state():
    first, second = (EmbeddingBag(9, 16, lr=1e-3).half() for _ in range(2))
    batch = torch.tensor([[1, 2, 2], [8, 1, 0]])
    (first(batch) + first(batch.flip(1))).sum().backward()  # used twice in one graph
    second.load_state_dict(first.state_dict())
    for table in (first, second):
        table(batch).square().sum().backward()
    assert torch.equal(first.weight, second.weight) and first.counter[1] == 3
    assert torch.equal(first.state, second.bfloat16().state)


def test_numpy_integers_key_the_same_bits():
    results = []
    for integer in (int, np.int64):
        weight, batch = torch.ones(1, 64).half(), (torch.ones(1, 64), torch.tensor([0]), torch.tensor([1]))
        rowwise_adagrad_(weight, torch.zeros(1), *batch, lr=2e-4, eps=0, seed=integer(3), step=integer(2))
        results.append(weight)
    assert torch.equal(*results)


def test_table_keeps_an_unsigned_seed_through_any_cast():
    table = EmbeddingBag(3, 4, seed=2**64 - 5).type(torch.float16)
    table(torch.tensor([[1]])).sum().backward()
    assert table.counter.tolist() == [-5, 1]


def test_table_refuses_bad_bags():
    table, indices = EmbeddingBag(3, 4), torch.tensor([0, 1])
    for offsets in ([1], [0, 3], [0, 2, 1]):
        with pytest.raises(ValueError, match="offsets must"):
            table(indices, torch.tensor(offsets))
    with pytest.raises(IndexError, match="input holds 3"):
        table(torch.tensor([[3]]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_optimizer_sees_the_summed_gradient_dense_or_sparse(device, dtype):
    results = []
    for sparse in (False, True):
        weight = nn.Parameter(torch.zeros(3, 2, dtype=dtype, device=device))
        optimizer = RowwiseAdagrad([weight], lr=1, eps=0, seed=0)
        found = nn.functional.embedding(torch.tensor([1, 1], device=device), weight, sparse=sparse)
        found.backward(torch.tensor([[6.0, 8.0]] * 2).to(found))
        optimizer.step(grad_scale=0.5)
        assert optimizer.state[weight]["sum"].tolist() == [0, 50, 0]
        results.append(weight.detach().cpu())
    assert torch.equal(*results)
    assert error(results[0], torch.tensor([[0, 0], [-0.84852814, -1.13137085], [0, 0]])) < 2 * torch.finfo(dtype).eps


def test_optimizer_resumes_exactly():
    def build(weights):
        return weights, RowwiseAdagrad(weights, lr=1e-3)

    def step(weights, optimizer):
        for weight in weights:
            weight.grad = randn(*weight.shape, dtype=weight.dtype)
        optimizer.step()

    first = build([nn.Parameter(torch.ones(shape, dtype=torch.bfloat16)) for shape in [(5, 3, 7), (4,), ()]])
    step(*first)
    second = build(copy.deepcopy(first[0]))
    second[1].load_state_dict(first[1].state_dict())
    step(*first)
    step(*second)
    assert all(map(torch.equal, first[0], second[0]))


def test_a_table_resets_as_torchs_does_and_names_an_input_that_is_no_tensor():
    ours, theirs = EmbeddingBag(5, 3, padding_idx=1), torch.nn.EmbeddingBag(5, 3, padding_idx=1)
    ours(torch.tensor([[0, 2]])).sum().backward()
    for table in (ours, theirs):
        torch.manual_seed(0)
        table.reset_parameters()
    assert torch.equal(ours.weight, theirs.weight) and not ours.state.any()
    with pytest.raises(TypeError, match="offsets must be a Tensor, not list"):
        ours(torch.tensor([0, 2]), [0, 1])
