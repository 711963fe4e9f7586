"""Training speed and peak memory beside the peers, which need the `bench` extra.

    python -m benchmarks.train GSM8K_FOLDER [--only full lora ...] [--against CHECKOUT]

The contenders of a race take turns, a step at a time, on the same examples. The first step is not counted.
`--against` adds a built checkout of another version to the races that are lowprec against itself.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from benchmarks.contenders import Task, plain, recipe, sft, trainer
from benchmarks.random_models import FAMILIES, LLAMA_1B, SMALL, save_random
from lowprec.kernels.matmul import onednn_has_bf16

LEANEST = ("optimizer.state_bits=8", "enable_activation_checkpointing=true", "optimizer_in_bwd=true")
QLORA, INT8 = ("qlora", "lora.base_method=rtn"), "compute_dtype=int8"
OTHER = "the other version"
SHORT_EXAMPLES = ("Qwen3-0.6B", "Qwen3.5-0.8B", "LFM2-350M")  # cut to 4 layers, on 8 examples of 60 tokens
# The first of each race is the peer that the others are compared with.
RACES = {
    "full": {
        "plain loop, fp32": (plain,),
        "plain loop, fp32, four examples a pass": (plain, 4),
        "plain loop, two lines changed": (plain, 1, True),
        "lowprec full": (recipe, "full"),
        "lowprec full, leanest": (recipe, "full", *LEANEST),
        "lowprec full, int8": (recipe, "full", INT8),
    },
    "trainer": {"Trainer, fp32": (trainer,), "Trainer, two lines changed": (trainer, True)},
    "trl": {"TRL, fp32": (sft,), "lowprec full": (recipe, "full")},
    "lora": {"TRL with PEFT": (sft, True), "lowprec lora": (recipe, "lora")},
    "qlora": {"TRL with bitsandbytes": (sft, True, True), "lowprec qlora": (recipe, *QLORA)},
    "full-int8": {"lowprec full": (recipe, "full"), "int8": (recipe, "full", INT8)},
    "lora-int8": {"lowprec lora": (recipe, "lora"), "int8": (recipe, "lora", INT8)},
    "qlora-int8": {"lowprec qlora": (recipe, *QLORA), "int8": (recipe, *QLORA, INT8)},
    "large-int8": {"lowprec full": (recipe, "full"), "int8": (recipe, "full", INT8)},
    "layers": {"lowprec full": (recipe, "full"), "the last third": (recipe, "full", "train_layers=10")},
    "large-speed": {"plain loop, fp32": (plain,), "lowprec full": (recipe, "full")},
    **{name: {"plain loop, fp32": (plain,), "lowprec full": (recipe, "full")} for name in SHORT_EXAMPLES},
    "large-memory": {
        "lowprec full, leanest": (recipe, "full", *LEANEST),
        "lowprec qlora, activation checkpointing": (recipe, *QLORA, LEANEST[1]),
    },
}


if onednn_has_bf16():  # elsewhere it is some 30 times slower than fp32
    RACES["full"]["plain loop, stock bf16"] = (plain, 1, False, torch.bfloat16)


def _contend(pipe, task, log, function, *arguments):
    with log.open("w") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    began, on_gpu = 0.0, task.device != "cpu"

    def turn(tokens, extra=0.0):
        """`extra` is seconds that were spent beforehand on this step's behalf."""
        nonlocal began
        if on_gpu:
            torch.cuda.synchronize()
        if tokens is not None:
            pipe.send((tokens, time.perf_counter() - began + extra))
        else:
            pipe.send("ready")
        pipe.recv()
        began = time.perf_counter()

    predicted = function(task, turn, *arguments)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    pipe.send((resident, predicted, torch.cuda.max_memory_reserved() if on_gpu else 0))


def race(entries, task, work, warm_up=1, checkout=None):
    """Each contender's tokens a second, peak RSS, predicted peak and peak on a GPU. Only one runs at any moment."""
    context, pipes, steps = multiprocessing.get_context("spawn"), {}, {name: [] for name in entries}

    def hear(name):
        try:
            return pipes[name].recv()
        except EOFError:
            sys.exit(f"{name} failed:\n{(work / name).read_text()[-2000:]}")

    def advance(name):
        pipes[name].send("go")
        return hear(name)

    for name, entry in entries.items():
        pipes[name], theirs = context.Pipe()
        with mock.patch.object(sys, "path", [str(checkout), *sys.path] if name == OTHER else sys.path):
            context.Process(target=_contend, args=(theirs, task, work / name, *entry), daemon=True).start()
        theirs.close()
        hear(name)  # one at a time, since some of the work before a first step is timed
    results = {}
    for _ in range(task.steps):
        for name in entries:
            steps[name].append(advance(name))
            results[name] = advance(name)  # "ready", and after the last step the memory
    counted = {name: times[warm_up:] or times for name, times in steps.items()}
    return {
        name: (sum(n for n, _ in timed) / sum(s for _, s in timed), *results[name]) for name, timed in counted.items()
    }


def large_task(data, work, layers, steps, shape=LLAMA_1B, windows=2, length=512):
    """A shape with random weights, and steps of some windows of text, all of it trained."""
    folder, text = work / f"large-{layers}", work / "text.txt"
    save_random(folder, shape | {"num_hidden_layers": layers})
    lines = (data / "train.jsonl").read_text(encoding="utf-8").splitlines()[:400]
    text.write_text(" ".join(" ".join(json.loads(line)["question"].split()) for line in lines), encoding="utf-8")
    return Task(str(folder), str(text), windows, steps, length)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.jsonl")
    parser.add_argument("--only", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--against", type=Path)
    args = parser.parse_args()
    print("| Race | Contender | tokens/s | against the first | peak RSS, GB | predicted |\n|---|---|---|---|---|---|")
    for title in args.only:
        with tempfile.TemporaryDirectory() as folder:
            work, task = Path(folder), Task(SMALL, str(args.data / "train.jsonl"), 8, args.steps)
            if title.startswith("large"):
                task = large_task(args.data, work, *((16, 2) if title == "large-memory" else (4, args.steps)))
            elif title in SHORT_EXAMPLES:
                task = large_task(args.data, work, 4, args.steps, FAMILIES[title], 8, 60)
            entries = RACES[title]
            if args.against and (first := next(iter(entries.items())))[0].startswith("lowprec"):
                entries = {OTHER: first[1]} | entries
            results = race(entries, task, work, checkout=args.against)
        first = next(iter(results.values()))[0]
        for name, (speed, peak, predicted, _) in results.items():
            expected = f"{predicted / 1e9:.2f}" if predicted else ""
            cells = f"{speed:.0f} | {speed / first:.2f} | {peak / 1e9:.2f} | {expected}"
            print(f"| {title} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
