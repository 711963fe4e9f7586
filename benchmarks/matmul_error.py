"""The matmul's error on SmolLM2-135M's real activations and gradients, as a multiple of rounding to bf16.

python -m benchmarks.matmul_error GSM8K_FOLDER
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch

from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.kernels.matmul import matmul
from lowprec.models import open_model
from lowprec.nn import loss, matrix
from lowprec.trainable.blueprint import Blueprint
from lowprec.training.objectives.sft import Sft

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def table(data):
    ratios, exact_path = defaultdict(list), defaultdict(int)

    def measured(a, b, bias=None, format=None, dtype=None, alpha=1.0):
        kind = "weight gradient" if a.stride(1) != 1 else "input gradient" if b.stride(1) != 1 else "forward"
        exact, ours = a.double() @ b.double().T * alpha, matmul(a, b, None, None, torch.float32, alpha)
        rounding = torch.dist(exact.bfloat16().double(), exact)
        ratios[kind].append(float(torch.dist(ours.bfloat16().double(), exact) / rounding))
        exact_path[kind] += bool(torch.dist(ours.double(), exact) < 0.005 * rounding)
        return ours.to(dtype or a.dtype)

    source = open_model(MODEL)
    examples = load_examples(DatasetConfig(str(data / "train.jsonl"), max_examples=2), source.tokenizer, None)
    model = Blueprint(source).build(torch.device("cpu"), torch.bfloat16)
    matrix.matmul = loss.matmul = measured
    try:
        model(model.pack(examples, [0, 1]), Sft().loss).backward()
    finally:
        matrix.matmul = loss.matmul = matmul
    print("| RMS error / rounding's | products | median | worst | took the exact path |\n|---|---|---|---|---|")
    for kind, values in ratios.items():
        print(f"| {kind} | {len(values)} | {median(values):.3f} | {max(values):.3f} | {exact_path[kind]} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    table(parser.parse_args().data)
