"""The share of a training step that is spent outside the kernels, and the step's speed, at each thread count.

That share is Python and torch's small operations. Little of it shrinks with more cores, so it limits them.
"""

import argparse
import collections
import tempfile
import time
from pathlib import Path

import torch

import lowprec
from benchmarks.random_models import SMALL
from lowprec.kernels.cpu.library import Library
from lowprec.training import loop


class Clock:
    """Times our compiled kernels, and oneDNN's products where bf16 hardware takes those."""

    def __init__(self):
        self.seconds, self.calls = collections.Counter(), collections.Counter()
        find = Library.entry
        Library.entry = lambda library, name, *arguments: self.timed(name, find(library, name, *arguments))
        torch.addmm = self.timed("oneDNN", torch.addmm)

    def timed(self, name, function):
        def call(*args, **kwargs):
            began = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds[name] += time.perf_counter() - began
            self.calls[name] += 1
            return result

        return call


def measure(clock, config, data, threads, steps):
    """Each step's line, with the kernels' seconds and calls. The first step, which warms up, is left out."""
    step, lines = loop.train_step, []

    def timed(*arguments):
        clock.seconds.clear(), clock.calls.clear()
        line = step(*arguments)
        lines.append(line | {"kernels": clock.seconds.total(), "calls": clock.calls.total()})
        return line

    loop.train_step = timed
    settings = [f"model={SMALL}", f"dataset.source={data}", f"dataset.max_examples={8 * steps}", "batch_size=8"]
    with tempfile.TemporaryDirectory() as folder:
        lowprec.run("finetune", config, [*settings, "shuffle=false", f"threads={threads}", f"output_dir={folder}"])
    loop.train_step = step
    return {key: sum(line[key] for line in lines[1:]) for key in ("tokens", "seconds", "kernels", "calls")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.jsonl")
    parser.add_argument("--configs", nargs="+", default=["full", "lora", "qlora"])
    parser.add_argument("--steps", type=int, default=3)
    most = torch.get_num_threads()
    doublings = sorted({min(most, 1 << power) for power in range(most.bit_length() + 1)})
    parser.add_argument("--threads", type=int, nargs="+", default=doublings)
    args, clock = parser.parse_args(), Clock()
    print("| Config | Threads | tokens/s | Outside the kernels | Calls a step |\n|---|---|---|---|---|")
    for config in args.configs:
        for threads in args.threads:
            sums = measure(clock, config, args.data / "train.jsonl", threads, args.steps)
            speed, outside = sums["tokens"] / sums["seconds"], 1 - sums["kernels"] / sums["seconds"]
            print(f"| {config} | {threads} | {speed:.0f} | {outside:.1%} | {sums['calls'] // (args.steps - 1)} |")


if __name__ == "__main__":
    main()
