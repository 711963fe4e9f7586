"""FBGEMM and DGL as plain functions, and the check that in fp32 we agree with them."""

import ctypes
import importlib.util
import itertools
import os
from pathlib import Path

import torch

from lowprec import graph, sparse

os.environ.setdefault("DGLBACKEND", "pytorch")


def load_dgl():
    import dgl

    return dgl


def fbgemm_update(weight, state, lr, eps):
    """FBGEMM's fused kernel with its defaults (prefetch 16, stochastic rounding), as a function of a batch."""
    library = ctypes.CDLL(str(Path(importlib.util.find_spec("fbgemm_gpu").origin).with_name("fbgemm.so")))
    name = "_ZN6fbgemm33GenerateRowWiseSparseAdaGradFusedIll{}EENS_"
    name += "34RowWiseSparseAdaGradFusedSignatureIT_T0_T1_E4TypeEiibbi"
    # It returns a std::function: in libstdc++, four words of which the last calls it with arguments by reference.
    function = (ctypes.c_void_p * 4)()
    library[name.format("t" if weight.dtype == torch.float16 else "f")](function, weight.shape[1], 16, 0, 1, -1)
    invoke = ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_void_p] * 11)(function[3])

    def update(grad, indices, lengths):
        pointers = (x.data_ptr() for x in (weight, grad, state, indices, lengths))
        words = map(ctypes.c_int64, (lengths.numel(), indices.numel(), weight.shape[0], *pointers))
        if not invoke(function, *map(ctypes.byref, (*words, ctypes.c_float(eps), ctypes.c_float(-lr)))):
            raise RuntimeError("FBGEMM refused the batch")

    return update


def fbgemm_table(rows, width, dtype):
    from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        ComputeDevice,
        SplitTableBatchedEmbeddingBagsCodegen,
    )

    return SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        weights_precision=SparseType(dtype),
        learning_rate=0.01,
    )


def _difference(ours, theirs, *inputs):
    """The largest relative error among the values and the gradients."""
    results = []
    for function in (ours, theirs):
        leaves = [x.clone().requires_grad_() for x in inputs]
        out = function(*leaves)
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)))
        results.append([out.detach(), *(x.grad for x in leaves)])
    return max(float((x - y).norm() / y.norm()) for x, y in zip(*results, strict=True) if x is not None)


def agreement():
    dgl = load_dgl()
    # Every node has an incoming edge, since DGL gives an infinite max to one that has none.
    src, dst, lengths = torch.randint(50, (400,)), torch.arange(400) % 50, torch.tensor([20, 1, 29])
    g, peer, ops = graph.Graph(src, dst, 50), dgl.graph((src, dst)), dgl.ops
    u, v, e, b = torch.rand(50, 3, 8) + 1, torch.rand(50, 3, 8) + 1, torch.rand(400, 3, 1) + 1, torch.randn(3, 8, 5)
    index, found = torch.randint(3, (50,)), {}

    def compare(name, mine, theirs, *inputs):
        ours, other = getattr(graph, name), getattr(ops, name)
        gap = _difference(lambda *x: mine(ours, g, *x), lambda *x: (theirs or mine)(other, peer, *x), *inputs)
        found[name] = max(found.get(name, 0), gap)

    arithmetic = ["add", "sub", "mul", "div"]
    for op, reduce in itertools.product([*arithmetic, "copy_lhs", "copy_rhs"], ["sum", "mean", "max", "min"]):
        x = u + torch.arange(50)[:, None, None]  # so that few messages tie
        compare("gspmm", lambda f, g, x, y, op=op, reduce=reduce: f(g, op, reduce, x, y), None, x, e)
    for op in [*arithmetic, "dot"]:
        compare("gsddmm", lambda f, g, x, y, op=op: f(g, op, x, y), None, u, v)
    compare("edge_softmax", lambda f, g, x: f(g, x), None, e)
    for reduce in ("sum", "mean", "max", "min"):
        compare("segment_reduce", lambda f, _, x, reduce=reduce: f(lengths, x, reduce), None, u)
    compare("segment_mm", lambda f, _, x, y: f(x, y, lengths), None, u[:, 0], b)
    compare("gather_mm", lambda f, _, x, y: f(x, y, idx_b=index), None, u[:, 0], b)

    start, batch = torch.randn(20, 37), (torch.randn(3, 37), torch.randint(20, (50,)), lengths)
    ours, theirs = ((start.clone(), torch.zeros(20)) for _ in range(2))
    sparse.rowwise_adagrad_(*ours, *batch, lr=0.1, eps=1e-5)
    fbgemm_update(*theirs, 0.1, 1e-5)(*batch)
    found["rowwise_adagrad_"] = max(float((x - y).norm() / y.norm()) for x, y in zip(ours, theirs, strict=True))
    print("| fp32 values and gradients | largest relative difference from DGL or FBGEMM |\n|---|---|")
    for name, gap in found.items():
        print(f"| `{name}` | {gap:.1e} |")
    if not all(gap < 1e-5 for gap in found.values()):
        raise SystemExit("The results differ")
