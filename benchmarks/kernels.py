"""Each kernel beside torch, in interleaved runs: python -m benchmarks.kernels [--only convert adamw linear]"""

import argparse
import time
from statistics import median

import torch

import lowprec
from lowprec.kernels import kernel_set

# The (outputs, inputs) of one block's seven linear layers.
SHAPES = {
    name: [(width, width)] * 2 + [(keys, width)] * 2 + [(inner, width)] * 2 + [(width, inner)]
    for name, (width, keys, inner) in {
        "135M": (576, 192, 1536),
        "1B": (2048, 512, 8192),
        "8B": (4096, 1024, 14336),
    }.items()
}


def race(functions, rounds):
    """Each function's median seconds. They take turns, since the machine's speed drifts."""
    times = [[] for _ in functions]
    for _ in range(rounds):
        for function, taken in zip(functions, times, strict=True):
            began = time.perf_counter()
            function()
            taken.append(time.perf_counter() - began)
    return [median(taken) for taken in times]


def convert():
    x = torch.randn(1 << 26)
    copy = torch.zeros_like(x)
    print("| Stochastic convert from fp32 | GB/s | a copy's GB/s | ratio |\n|---|---|---|---|")
    for dtype in (torch.bfloat16, torch.float16):
        out = torch.zeros_like(x, dtype=dtype)
        pair = [
            lambda out=out: lowprec.convert(x, out.dtype, rounding="stochastic", seed=0, out=out),
            lambda: copy.copy_(x),
        ]
        ours, plain = (size * x.numel() / seconds / 1e9 for size, seconds in zip((6, 8), race(pair, 25), strict=True))
        print(f"| to {dtype} | {ours:.1f} | {plain:.1f} | {ours / plain:.2f} |")


def adamw():
    def stepper(kind, dtype, **options):
        parameters = [torch.nn.Parameter(torch.randn(1536, 576).to(dtype)) for _ in range(64)]
        for parameter in parameters:
            parameter.grad = parameter.detach().flip(0)
        return kind(parameters, **options).step

    steppers = {
        "torch, fused, fp32": stepper(torch.optim.AdamW, torch.float32, fused=True),
        "bf16": stepper(lowprec.optim.AdamW, torch.bfloat16),
        "bf16, Kahan": stepper(lowprec.optim.AdamW, torch.bfloat16, rounding="kahan"),
        "bf16, 8-bit state": stepper(lowprec.optim.AdamW, torch.bfloat16, state_bits=8),
        "fp16": stepper(lowprec.optim.AdamW, torch.float16),
    }
    times = race(list(steppers.values()), 15)
    print("| AdamW | ns a parameter | against torch's time |\n|---|---|---|")
    for name, seconds in zip(steppers, times, strict=True):
        print(f"| {name} | {seconds / (64 * 1536 * 576) * 1e9:.2f} | {seconds / times[0]:.2f} |")


def _forward_and_backward(function, dtype, *tensors):
    x, weight, grad = (tensor.to(dtype).detach().requires_grad_() for tensor in tensors)
    return lambda: torch.autograd.grad(function(x, weight), (x, weight), grad)


def linear():
    print("| One block's linear layers, both passes | tokens | GFLOP/s | torch fp32 | ratio | worst layer |")
    print("|---|---|---|---|---|---|")
    for name, shapes in SHAPES.items():
        for tokens in (512, 2048):
            seconds = {}
            for outputs, inputs in set(shapes):
                tensors = torch.randn(tokens, inputs), torch.randn(outputs, inputs), torch.randn(tokens, outputs)
                ours = _forward_and_backward(lowprec.nn.functional.linear, torch.bfloat16, *tensors)
                theirs = _forward_and_backward(torch.nn.functional.linear, torch.float32, *tensors)
                rounds = min(25, max(2, int(4e10 / (tokens * outputs * inputs))))
                seconds[outputs, inputs] = race([ours, theirs], rounds)
            work = sum(6 * tokens * outputs * inputs for outputs, inputs in shapes) / 1e9
            fast, slow = (work / sum(seconds[shape][side] for shape in shapes) for side in (0, 1))
            worst = min(theirs / ours for ours, theirs in seconds.values())
            print(f"| {name} | {tokens} | {fast:.0f} | {slow:.0f} | {fast / slow:.2f} | {worst:.2f} |", flush=True)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (convert, adamw, linear)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    print(f"Kernels: {kernel_set(torch.device('cpu'))}, threads: {torch.get_num_threads()}")
    for name in parser.parse_args().only:
        print()
        tables[name]()
