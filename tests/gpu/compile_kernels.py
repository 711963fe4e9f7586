"""Compile each Triton kernel for one GPU, as the public functions would launch it there."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lowprec.formats import FORMATS
from lowprec.graph import Graph, gsddmm, gspmm, segment_mm
from lowprec.kernels import gpu
from lowprec.kernels.gpu import (
    adamw,
    attention,
    bidirectional,
    blocks,
    convert,
    encoder_layers,
    graph,
    graph_mm,
    layers,
    loss,
    matvec,
    sparse,
)
from lowprec.kernels.matmul import matmul
from lowprec.kernels.rounding import ROUNDINGS
from lowprec.optim import AdamW
from lowprec.sparse import rowwise_adagrad_

TARGETS = [
    *(GPUTarget("cuda", capability, 32) for capability in (70, 75, 80, 90, 100, 120)),
    *(
        GPUTarget("hip", name, lanes)
        for name, lanes in [("gfx90a", 64), ("gfx942", 64), ("gfx1100", 32), ("gfx1201", 32)]
    ),
]
POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*i16", torch.int64: "*i64"}
POINTERS |= {torch.int8: "*i8", torch.int32: "*i32"}
WIDE = ("key", "offset")
MODULES = (adamw, attention, bidirectional, blocks, convert, encoder_layers)
MODULES += (graph, graph_mm, layers, loss, matvec, sparse)


def compile_for(target, kernel, arguments, constants):
    options = {"num_warps": constants.pop("num_warps", 4), "enable_fp_fusion": False}
    signature, aligned = {}, {}
    for place, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
        if name in WIDE:
            signature[name] = "i64"
            continue
        if torch.is_tensor(value) or (isinstance(value, int) and value % 16 == 0):
            aligned[place,] = [["tt.divisibility", 16]]
        if torch.is_tensor(value):
            signature[name] = POINTERS[value.dtype]
        elif value is None or (isinstance(value, int) and value == 1):  # which a launch makes constants too
            constants[name] = value
        else:
            signature[name] = "fp32" if isinstance(value, float) else "i32"
    signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
    code = triton.compile(ASTSource(kernel, signature, constants, aligned), target, options).asm
    assert code["cubin" if target.backend == "cuda" else "hsaco"]
    assert "tt.atomic" not in code["ttir"]
    if target.backend == "cuda" and kernel in (adamw.adamw_kernel, convert.convert_kernel):
        assert "ld.global.v4" in code["ptx"] and "st.global.v4" in code["ptx"]  # or they could not keep up with a copy
    print(target.arch, kernel.__name__, flush=True)


def main():
    gpu.serves = lambda _: True
    g, rows = Graph([0, 1], [1, 1]), torch.tensor([1, 1])
    for turn, target in enumerate(TARGETS):
        for module in MODULES:
            module.run = lambda kernel, _, *given, target=target, **named: compile_for(target, kernel, given, named)
        # Each target takes other types and ops, with bf16 first since sm_70 has none.
        x = torch.ones(2, 32, dtype=(torch.bfloat16, torch.float16, torch.float32)[turn % 3])
        rowwise_adagrad_(x, torch.zeros(2), x, rows, rows, lr=0.1, eps=0.0)
        gspmm(g, ("mul", "div", "add")[turn % 3], ("sum", "max", "mean", "min")[turn % 4], x, x[:, 0])
        gsddmm(g, ("dot", "sub")[turn % 2], x, x)
        convert.convert(x, x.float(), ROUNDINGS[turn // 2 % 3], 0, 0)
        weight = torch.nn.Parameter(x)
        weight.grad = x
        AdamW([weight], rounding=("stochastic", "kahan")[turn // 3 % 2], state_bits=(16, 8, 32, 8)[turn % 4]).step()
        for format, row in [*FORMATS.items()][turn % 3 :: 3]:
            data = torch.zeros(2, row.block_bytes, dtype=torch.uint8)
            blocks.decode(data, format, x.dtype)
            matmul(x.new_ones(2, row.block), data, x[0, :2] if turn % 2 else None, format)
        wide = x.new_ones(2, (2048, 576, 16384)[turn % 3])  # as many warps as real models take
        layers.rms_norm(wide, wide[0], 1e-6), layers.rms_norm_backward(wide, wide, wide[0].float(), 1e-6)
        layers.gated(x, x, bool(turn % 2)), layers.gated_backward(x, x, x, bool(turn % 2))
        layers.rotary(x.new_ones(1, 2, 3, 128), x, x, bool(turn % 2))
        rate, added = 0.1 * (turn % 2), wide if turn % 2 else None
        encoder_layers.dropout(x, 0.1, 7), encoder_layers.gelu(wide, added)
        encoder_layers.layer_norm(wide, added, wide[0].float(), None if turn else wide[0].float(), 1e-6, rate, 7)
        encoder_layers.layer_norm_backward(wide, wide, added, wide[0].float(), 1e-6, rate, 7)
        heads, bias = (
            x.new_ones(2, 3, (32, 64)[turn % 2]),
            (torch.ones(3, 32), rows.int()) if turn % 3 else (None, None),
        )
        bidirectional.forward(heads, heads, heads, rows.int(), *bias, rate, 7)
        bidirectional.backward(heads, heads, heads, heads, rows.int(), *bias, rate, 7)
        cache = x.new_ones(2, 1, 256, (64, 96, 256)[turn % 3])
        attention.newest_attention(cache[:, 0, :4], cache, cache, rows, 0, 0.1, 30.0 * (turn % 2))
        loss.cross_entropy(wide.float(), rows, 30.0 * (turn % 2), None if turn == 3 else wide, 4.0)
        if turn % 2:
            graph_mm.launch(x, x, x.new_empty(1, 32, 32), torch.tensor([0, 2]))
        else:
            segment_mm(x, x.new_ones(2, 32, 8), rows)


if __name__ == "__main__":
    main()
