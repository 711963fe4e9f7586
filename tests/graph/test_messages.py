"""Values and gradients against float64, computed the naive way with a message for each edge."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowprec.graph import Graph, edge_softmax, gather_mm, gsddmm, gspmm, segment_mm, segment_reduce
from lowprec.kernels.graph import aggregate
from lowprec.kernels.graph_mm import segment_products
from tests.graph.backends import INTERPRETING
from tests.numbers import DTYPES, assert_rounded_once, randn, same_bits, threads

OPS = ["add", "sub", "mul", "div", "copy_lhs", "copy_rhs"]
REDUCERS = ["sum", "mean", "max", "min"]
SHAPES = [((), ()), ((19,), (19,)), ((19,), ()), ((1,), (9,)), ((2, 9), (2, 1)), ((2, 1, 3), (2, 1)), ((3,), (2, 3))]
# Node 3 is isolated, node 4 only sends, 0 -> 1 repeats and 2 has a loop.
SRC, DST, NODES = torch.tensor([0, 2, 4, 0, 1, 2, 4, 1]), torch.tensor([1, 2, 0, 1, 2, 1, 1, 0]), 5


def variants(*axes, turn):
    """Every combination. The interpreter, a thousand times slower, takes one that changes with `turn`."""
    return [tuple(axis[turn % len(axis)] for axis in axes)] if INTERPRETING else itertools.product(*axes)


def message(op, x, y):
    rank = max(x.ndim, y.ndim)
    if op.startswith("copy"):
        return x if op == "copy_lhs" else y
    x, y = (t.reshape(len(t), *[1] * (rank - t.ndim), *t.shape[1:]) for t in (x, y))
    if op == "dot":
        return (x * y).sum(-1, keepdim=True) if rank > 1 else x * y
    return getattr(torch, op)(x, y)


def reduced(messages, dst, nodes, reduce):
    def one(part):
        if len(part) == 0 or reduce == "sum":
            return part.sum(0)
        return part.mean(0) if reduce == "mean" else getattr(part, reduce)(0).values  # the first of equals

    return torch.stack([one(messages[dst == node]) for node in range(nodes)])


def features(rows, shape, dtype, seed=0):
    x = randn(rows, *shape, seed=seed)
    return (x + x.sign() / 2).to(dtype)  # away from 0, for div


def compare(ours, exact, inputs, device, slack=1.05):
    mine = [x.to(device, copy=True).requires_grad_() for x in inputs]
    wide = [x.double().requires_grad_() for x in inputs]
    result, expected = ours(*mine), exact(*wide)
    assert result.dtype == inputs[0].dtype
    assert_rounded_once(result.cpu(), expected, slack)
    grad = randn(*expected.shape, dtype=result.dtype, seed=7)
    result.backward(grad.to(device))
    expected.backward(grad.double())
    for x, y in zip(mine, wide, strict=True):
        assert (x.grad is None) == (y.grad is None)
        if y.grad is not None:
            assert_rounded_once(x.grad.cpu(), y.grad, slack)


def check_gspmm(src, dst, nodes, op, reduce, shapes, dtype, device):
    g = Graph(src, dst, nodes).to(device)
    inputs = [features(nodes, shapes[0], dtype), features(len(src), shapes[1], dtype, 1)]
    compare(
        lambda x, y: gspmm(g, op, reduce, x, y),
        lambda x, y: reduced(message(op, x[src], y), dst, nodes, reduce),
        inputs,
        device,
    )


def check_gsddmm(src, dst, nodes, op, targets, shapes, dtype, device):
    g, rows = Graph(src, dst, nodes).to(device), {"u": src, "v": dst, "e": slice(None)}
    inputs = [features(len(src) if targets[n] == "e" else nodes, shapes[n], dtype, n) for n in (0, 1)]
    compare(
        lambda x, y: gsddmm(g, op, x, y, *targets),
        lambda x, y: message(op, x[rows[targets[0]]], y[rows[targets[1]]]),
        inputs,
        device,
    )


def check_softmax(src, dst, nodes, shape, dtype, device):
    g, order = Graph(src, dst, nodes).to(device), dst.argsort(stable=True).argsort()
    compare(
        lambda x: edge_softmax(g, x),
        lambda x: torch.cat([x[dst == node].softmax(0) for node in range(nodes)])[order],
        [features(len(src), shape, dtype) + 100],  # which would overflow without the maximum taken off
        device,
    )


@pytest.mark.parametrize(("turn", "case"), list(enumerate(itertools.product(OPS, REDUCERS))))
def test_gspmm(device, turn, case):
    for shapes, dtype in variants(SHAPES, DTYPES, turn=turn):
        check_gspmm(SRC, DST, NODES, *case, shapes, dtype, device)


@pytest.mark.parametrize(("turn", "case"), list(enumerate(itertools.product([*OPS, "dot"], "uve"))))
def test_gsddmm(device, turn, case):
    for shapes, dtype in variants(SHAPES, DTYPES, turn=turn):
        other = "uve"[(turn // 3 + SHAPES.index(shapes) * (not INTERPRETING)) % 3]
        check_gsddmm(SRC, DST, NODES, case[0], (case[1], other), shapes, dtype, device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_edge_softmax(device, dtype):
    for (shape,) in variants([(), (9,), (2, 3, 1)], turn=DTYPES.index(dtype)):
        check_softmax(SRC, DST, NODES, shape, dtype, device)


@pytest.mark.parametrize("reduce", REDUCERS)
def test_segment_reduce(device, reduce):
    lengths = torch.tensor([0, 3, 1, 0, 40])
    for shape, dtype in variants([(), (2, 5), (130,)], DTYPES, turn=REDUCERS.index(reduce)):
        compare(
            lambda x: segment_reduce(lengths.int().to(device), x, reduce),
            lambda x: reduced(x, torch.repeat_interleave(lengths), len(lengths), reduce),
            [features(44, shape, dtype)],
            device,
        )


@pytest.mark.parametrize("reduce", ["sum", "max"] if INTERPRETING else REDUCERS)
def test_a_node_with_100_000_edges(device, reduce):
    src, dst = torch.arange(100_000) % 3, torch.ones(100_000, dtype=torch.int64)
    for shapes, dtype in [(((), ()), torch.bfloat16)] if INTERPRETING else [(((9,), (1,)), d) for d in DTYPES]:
        check_gspmm(src, dst, 3, "mul", reduce, shapes, dtype, device)
        if reduce == "sum" and not INTERPRETING:
            check_gsddmm(src, dst, 3, "dot", "uv", ((9,), (9,)), dtype, device)
            check_softmax(src, dst, 3, (2,), dtype, device)


def test_no_edges(device):
    none = torch.zeros(0, dtype=torch.int64)
    for op, reduce in itertools.product(OPS, REDUCERS):
        check_gspmm(none, none, 3, op, reduce, ((4,), (1,)), torch.bfloat16, device)
        check_gsddmm(none, none, 3, op, "uv", ((4,), (1,)), torch.float16, device)
    check_softmax(none, none, 3, (2,), torch.float32, device)
    empty = Graph([], []).to(device)
    assert gspmm(empty, "copy_lhs", "max", torch.ones(0, 4, device=device), None).shape == (0, 4)


def test_long_sums_do_not_stall(device):
    ones = torch.ones(5000, dtype=torch.bfloat16, device=device)
    assert segment_reduce([5000], ones, "sum").item() == 4992
    assert gsddmm(Graph([0], [0]).to(device), "dot", ones[None, :1000], ones[None, :1000]).item() == 1000


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_ties_go_to_the_first_edge_and_nan_is_kept(device, reduce):
    worst = -torch.inf if reduce == "max" else torch.inf
    x = torch.tensor([[worst, 1, worst], [2, torch.nan, worst], [2, 3, worst]], device=device, requires_grad=True)
    out = gspmm(Graph([0, 0, 0], [0, 0, 0]).to(device), "copy_rhs", reduce, None, x)
    out.sum().backward()
    assert same_bits(out.detach().cpu(), torch.tensor([[2, torch.nan, worst]]))
    assert x.grad.tolist() == [[0, 0, 1], [1, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_products(device, dtype):
    lengths = torch.tensor([35, 0, 1, 6])
    index = torch.repeat_interleave(lengths)
    shuffled = index[randn(42).argsort()]
    inputs = [randn(42, 37, dtype=dtype), randn(4, 37, 19, dtype=dtype)]
    for ours, rows in [
        (lambda a, b: segment_mm(a, b, lengths), index),
        (lambda a, b: gather_mm(a, b, idx_b=shuffled.to(device)), shuffled),
    ]:
        compare(ours, lambda a, b, rows=rows: (a[:, None] @ b[rows])[:, 0], inputs, device, slack=1.1)
    compare(lambda a, b: gather_mm(a, b, idx_b=[]), lambda a, b: a @ b[0], [inputs[0][:0], inputs[1]], device)


def test_products_on_bf16_hardware(monkeypatch):
    for module in ("graph_mm", "matmul"):  # naming a kernel set, as `device` does, turns oneDNN off
        monkeypatch.setattr(f"lowprec.kernels.{module}.onednn_is_faster", lambda: True)
    test_products(torch.device("cpu"), torch.bfloat16)


def test_every_kernel_set(kernels):
    for turn, shapes in enumerate(SHAPES):
        check_gspmm(SRC, DST, NODES, "mul", REDUCERS[turn % 4], shapes, DTYPES[turn % 3], "cpu")
        check_gsddmm(SRC, DST, NODES, ("div", "dot")[turn % 2], "uv", shapes, DTYPES[turn % 3], "cpu")
    test_products("cpu", torch.bfloat16)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=30), st.data())
def test_any_graph_and_broadcast(edges, data):
    full = data.draw(st.lists(st.integers(1, 9), max_size=3))
    shapes = [[n if data.draw(st.booleans()) else 1 for n in full][data.draw(st.integers(0, 1)) :] for _ in range(2)]
    op, reduce = data.draw(st.sampled_from(OPS)), data.draw(st.sampled_from(REDUCERS))
    check_gspmm(*torch.tensor(edges).T, 6, op, reduce, shapes, torch.float32, "cpu")


def test_any_thread_count_and_any_strides():
    src, dst = torch.randint(500, (2, 20_000), generator=torch.Generator().manual_seed(0))
    g, x, w = Graph(src, dst), randn(40, 500).T, randn(20_000, 2)[:, 0]
    results = []
    for count, operands in [(1, (x, w)), (3, (x.contiguous(), w.contiguous()))]:
        with threads(count):
            results.append([gspmm(g, "mul", "sum", *operands), gsddmm(g, "dot", operands[0], x)])
    assert all(map(torch.equal, *results))


def test_autocast():
    g, x, w = Graph(SRC, DST), randn(NODES, 8).requires_grad_(), randn(len(SRC), dtype=torch.bfloat16)
    b = randn(2, 8, 3).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        hidden = gspmm(g, "mul", "sum", x, edge_softmax(g, w))
        out = segment_mm(hidden, b, [2, 3])
    assert torch.equal(hidden, gspmm(g, "mul", "sum", x.bfloat16(), edge_softmax(g, w)))
    assert torch.equal(out, segment_mm(hidden, b.bfloat16(), [2, 3]))
    out.sum().backward()
    assert x.grad.dtype == b.grad.dtype == torch.float32


def test_fake_rules():
    offsets, x = torch.tensor([0, 2, 5]), randn(5, 4)
    arguments = (x, None, None, None, "copy", "max", offsets, None, [2, 4], x.dtype)
    torch.library.opcheck(aggregate, arguments, test_utils="test_faketensor")
    torch.library.opcheck(segment_products, (x, randn(2, 4, 3), offsets), test_utils="test_faketensor")


G, X, B = Graph(SRC, DST), torch.ones(NODES, 4), torch.ones(2, 4, 3)
MISTAKES = {
    "src holds -1": lambda: Graph([-1], [0]),
    "dst holds 3": lambda: Graph([0], [3], 3),
    "int32 or int64": lambda: Graph([0.5], [1]),
    "2 edges and dst has 1": lambda: Graph([0, 1], [1]),
    "one dtype and device": lambda: gsddmm(G, "add", X, X.half()),
    "graph is on cpu": lambda: gspmm(G, "copy_lhs", "sum", X.to("meta"), None),
    "has 8 edges": lambda: gspmm(G, "mul", "sum", X, X),
    "do not broadcast": lambda: gsddmm(G, "dot", X, X[:, :3]),
    "not NoneType": lambda: gspmm(G, "mul", "sum", X, None),
    "reduce must be": lambda: gspmm(G, "copy_lhs", "prod", X, None),
    "add up to 4": lambda: segment_reduce([1, 3], X, "sum"),
    "from 0 to 5": lambda: segment_mm(X, B, [6, -1]),
    "idx_b holds 2": lambda: gather_mm(X, B, idx_b=[0, 1, 2, 0, 0]),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_mistakes_name_their_cause(cause):
    with pytest.raises((ValueError, IndexError), match=cause):
        MISTAKES[cause]()
