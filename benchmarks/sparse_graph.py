"""Embedding tables and graph operations beside FBGEMM, DGL and torch: python -m benchmarks.sparse_graph

Needs fbgemm-gpu-cpu==1.8.0 and dgl==1.1.3, on x86-64 Linux. Times are medians of interleaved runs. GB/s counts the
rows read and written.
"""

import argparse
import itertools
import warnings
from functools import partial

import torch

from benchmarks.kernels import race
from benchmarks.sparse_graph_peers import agreement, fbgemm_table, fbgemm_update, load_dgl
from lowprec import graph, sparse
from lowprec.kernels import kernel_set

BF16 = torch.bfloat16


def header(*columns):
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def copy_speed():
    x, y = torch.ones(1 << 26), torch.zeros(1 << 26)
    return f"GB/s (a copy: {2 * x.nbytes / race([lambda: y.copy_(x)], 7)[0] / 1e9:.1f})"


def bags(rows, width, count, longest=200):
    lengths = torch.randint(1, longest + 1, (count,))
    return torch.randn(count, width), torch.randint(rows, (int(lengths.sum()),)), lengths


def filled(rows, width, dtype):
    return (torch.randn(1000, width) / 10).to(dtype).repeat(rows // 1000, 1)


def in_turn(batches, *functions):
    """Seconds for each lookup. No batch is used twice, so no one finds its rows cached."""
    remaining = iter(batches)
    seconds = race([lambda f=f: f(*next(remaining)) for f in functions], len(batches) // len(functions))
    return [s * len(batches) / sum(len(batch[1]) for batch in batches) for s in seconds]


def adagrad(scale):
    rows, threads = int(4e6 * scale), torch.get_num_threads()
    torch.set_num_threads(1)
    header("fp16 update, one thread, bags of 1 to 200", "M lookups/s", copy_speed(), "FBGEMM's M/s", "ratio")
    for width in (32, 64, 128, 256):
        weight, state = filled(rows, width, torch.float16), torch.ones(rows)
        mine = partial(sparse.rowwise_adagrad_, weight, state, lr=0.01, eps=1e-5, seed=0)
        for count, rounds in [(10, 500), (2048, 7)]:
            batches = [bags(rows, width, count) for _ in range(2 * rounds)]
            ours, theirs = in_turn(batches, mine, fbgemm_update(weight, state, 0.01, 1e-5))
            speeds = f"{1e-6 / ours:.1f} | {(4 * width + 8) / ours / 1e9:.1f} | {1e-6 / theirs:.1f}"
            print(f"| D = {width}, {count} bags | {speeds} | {theirs / ours:.2f} |", flush=True)
    torch.set_num_threads(threads)


def train_step(table, grad, indices, lengths):
    out = table(indices, torch.nn.functional.pad(lengths.cumsum(0), (1, 0)))
    out.backward(grad.to(out.dtype))


def our_table(rows, width):
    table = sparse.EmbeddingBag(1, width, mode="sum", include_last_offset=True, dtype=torch.float16)
    table.weight.data, table.state = filled(rows, width, torch.float16), torch.zeros(rows)  # quicker than normal_
    return table


def table(scale):
    rows, width = int(4e6 * scale), 64
    header("Lookup and update, 2,048 bags", "M lookups/s", copy_speed(), "fbgemm_gpu's fp16, fp32", "ratio")
    tables = [our_table(rows, width), *(fbgemm_table(rows, width, dtype) for dtype in ("fp16", "fp32"))]
    ours, *theirs = in_turn([bags(rows, width, 2048) for _ in range(21)], *(partial(train_step, t) for t in tables))
    speeds = f"{1e-6 / ours:.1f} | {(6 * width + 8) / ours / 1e9:.1f} | {1e-6 / theirs[0]:.1f}, {1e-6 / theirs[1]:.1f}"
    print(f"| fp16, D = {width} | {speeds} | {min(theirs) / ours:.2f} |")


def edges(nodes, count, law):
    """Under the power law, the k-th most linked node's in-degree falls as k^-0.8."""
    ranks = (torch.rand(count).double() ** (5 if law == "power-law" else 1) * nodes).long()
    return torch.randint(nodes, (count,)), torch.randperm(nodes)[ranks]


def messages(scale):
    dgl, nodes, count, width = load_dgl(), int(2e5 * scale), int(2e6 * scale), 128
    header("bf16, 128 features", "M edges/s", copy_speed(), "fp32 DGL's", "fp32 torch CSR's", "ratio")
    x, y, w = torch.randn(nodes, width), torch.randn(nodes, width), torch.rand(count, 1)
    for law in ("uniform", "power-law"):
        src, dst = edges(nodes, count, law)
        g, peer = graph.Graph(src, dst, nodes), dgl.graph((src, dst), num_nodes=nodes).int()
        csr = torch.sparse_coo_tensor(torch.stack([dst, src]), w[:, 0], (nodes, nodes)).to_sparse_csr()
        contests = {
            "gspmm (mul, sum)": [
                partial(graph.gspmm, g, "mul", "sum", x.to(BF16), w.to(BF16)),
                partial(dgl.ops.u_mul_e_sum, peer, x, w),
                partial(torch.mm, csr, x),
                partial(torch.sparse.mm, csr, x, "sum"),
            ],
            "gsddmm (dot)": [
                partial(graph.gsddmm, g, "dot", x.to(BF16), y.to(BF16)),
                partial(dgl.ops.u_dot_v, peer, x, y),
                partial(torch.sparse.sampled_addmm, csr, y, x.T, beta=0),
            ],
        }
        for name, functions in contests.items():
            ours, theirs, *plain = (count / seconds / 1e6 for seconds in race(functions, 7))
            speeds = (
                f"{ours:.1f} | {ours * 2 * width * (1 + nodes / count) / 1e3:.1f} | {theirs:.1f} | {max(plain):.1f}"
            )
            print(f"| {name}, {law} | {speeds} | {ours / max(theirs, *plain):.2f} |", flush=True)


def products(scale):
    dgl, kinds, width = load_dgl(), 16, 128
    header("bf16, 16 matrices of 128 × 128", "GFLOP/s", copy_speed(), "fp32 DGL's", "ratio")
    for name, rows in [("segment_mm", int(2e5 * scale)), ("gather_mm", int(2e4 * scale))]:
        a, b, index = torch.randn(rows, width), torch.randn(kinds, width, width), torch.randint(kinds, (rows,))
        given, named = ([index.bincount()], {}) if name == "segment_mm" else ([], {"idx_b": index})
        pair = [(graph, a.to(BF16), b.to(BF16)), (dgl.ops, a, b)]
        ours, theirs = race([partial(getattr(home, name), x, y, *given, **named) for home, x, y in pair], 7)
        work = 2 * rows * width * width / 1e9
        speeds = f"{work / ours:.0f} | {a.nbytes / ours / 1e9:.1f} | {work / theirs:.0f}"
        print(f"| {name}, {rows:,} rows | {speeds} | {theirs / ours:.2f} |", flush=True)


def peak_bytes(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def growth(scale):
    nodes, rows = int(2e5 * scale), int(4e6 * scale)
    x, embedding = torch.randn(nodes, 128).to(BF16).requires_grad_(), our_table(rows, 64)

    def passing(count):
        g = graph.Graph(*edges(nodes, count, "uniform"), nodes)
        w = torch.rand(count, 1).to(BF16).requires_grad_()
        return lambda: torch.autograd.grad(graph.gspmm(g, "mul", "sum", x, w), (x, w), x)

    header("Forward and backward", "ms", "at ten times", "peak MB allocated", "at ten times")
    for name, pair in {
        f"gspmm, {5 * nodes:,} edges": [passing(n * nodes) for n in (5, 50)],
        "EmbeddingBag, 2,048 bags": [partial(train_step, embedding, *bags(rows, 64, n)) for n in (2048, 20480)],
    }.items():
        figures = [1e3 * seconds for seconds in race(pair, 3)] + [peak_bytes(function) / 1e6 for function in pair]
        print(f"| {name} | {' | '.join(f'{figure:.1f}' for figure in figures)} |", flush=True)


def main():
    parts = {"agreement": lambda _: agreement()} | {f.__name__: f for f in (adagrad, table, messages, products, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--scale", type=float, default=1.0, help="of the rows, nodes and edges")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(f"Kernels: {kernel_set(torch.device('cpu'))}, {torch.get_num_threads()} threads")
    for name in args.only:
        print()
        parts[name](args.scale)


if __name__ == "__main__":
    main()
