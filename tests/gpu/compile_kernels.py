"""Compile each Triton kernel for one GPU, as the public functions would launch it there."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lowprec.graph import Graph, gsddmm, gspmm, segment_mm
from lowprec.kernels import gpu
from lowprec.kernels.gpu import graph, graph_mm, sparse
from lowprec.sparse import rowwise_adagrad_

TARGETS = [
    *(GPUTarget("cuda", capability, 32) for capability in (70, 75, 80, 90)),
    *(GPUTarget("hip", name, lanes) for name, lanes in [("gfx90a", 64), ("gfx942", 64), ("gfx1100", 32)]),
]
POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*i16", torch.int64: "*i64"}


def compile_for(target, kernel, arguments, constants):
    options = {"num_warps": constants.pop("num_warps", 4), "enable_fp_fusion": False}
    signature = {}
    for name, value in zip(kernel.arg_names, arguments, strict=False):
        if torch.is_tensor(value):
            signature[name] = POINTERS[value.dtype]
        elif value is None or (isinstance(value, int) and value == 1):  # which a launch makes constants too
            constants[name] = value
        else:
            signature[name] = "fp32" if isinstance(value, float) else "i32"
    signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
    code = triton.compile(ASTSource(kernel, signature, constants), target, options).asm
    assert code["cubin" if target.backend == "cuda" else "hsaco"]
    assert "tt.atomic" not in code["ttir"]
    print(target.arch, kernel.__name__, flush=True)


def main():
    gpu.serves = lambda _: True
    g, rows = Graph([0, 1], [1, 1]), torch.tensor([1, 1])
    for turn, target in enumerate(TARGETS):
        for module in (graph, graph_mm, sparse):
            module.run = lambda kernel, _, *given, target=target, **named: compile_for(target, kernel, given, named)
        # Each target takes other types and ops, with bf16 first since sm_70 has none.
        x = torch.ones(2, 32, dtype=(torch.bfloat16, torch.float16, torch.float32)[turn % 3])
        rowwise_adagrad_(x, torch.zeros(2), x, rows, rows, lr=0.1, eps=0.0)
        gspmm(g, ("mul", "div", "add")[turn % 3], ("sum", "max", "mean", "min")[turn % 4], x, x[:, 0])
        gsddmm(g, ("dot", "sub")[turn % 2], x, x)
        if turn % 2:
            graph_mm.launch(x, x, x.new_empty(1, 32, 32), torch.tensor([0, 2]))
        else:
            segment_mm(x, x.new_ones(2, 32, 8), rows)


if __name__ == "__main__":
    main()
