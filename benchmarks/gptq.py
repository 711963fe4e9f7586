"""GPTQ's time and loss beside another lowprec's: python -m benchmarks.gptq OTHER_PYTHON DATA [--layers 1]

DATA holds wikitext2/{valid,test}.txt. The model is cut to its first layers, which all cost the same. Each version
rounds it to Q4_0 on 16,384 tokens, and this one measures both files on 4,096 others.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.random_models import save_first_layers
from lowprec.compression.quality import Logits, compare_logits
from lowprec.compression.windows import measuring_windows
from lowprec.data import DatasetConfig
from lowprec.models import open_model

CPU = torch.device("cpu")
# Prints the seconds until the last matrix of a layer has been rounded.
WORKER = """
import sys, time, torch
from lowprec.compression.quantizer import QuantizerConfig, quantized_weights
from lowprec.compression.windows import calibration_windows
from lowprec.data import DatasetConfig
from lowprec.models import open_model
from lowprec.export.files import write_gguf
from lowprec.quant import Blocks
model, text, path = sys.argv[1:]
source = open_model(model)
windows, weights, began = calibration_windows(source, DatasetConfig(text)), [], time.perf_counter()
for pair in quantized_weights(source, QuantizerConfig("q4_0", "gptq"), windows, torch.device("cpu"), torch.bfloat16):
    weights.append(pair)
    seconds = time.perf_counter() - began if isinstance(pair[1], Blocks) else seconds
write_gguf(path, source, weights, "q4_0")
print(seconds)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--layers", type=int, default=1)
    args = parser.parse_args()
    texts = args.data.resolve() / "wikitext2"
    with tempfile.TemporaryDirectory() as folder:
        source = open_model(model := save_first_layers(Path(folder, "model"), args.model, args.layers))
        windows = measuring_windows(source, DatasetConfig(str(texts / "test.txt")))
        expected, path = Logits(source, windows, CPU), Path(folder, "model.gguf")
        print("| Version | Seconds a layer | KL, WikiText-2 |\n|---|---|---|")
        # With -E, no PYTHONPATH can make the other interpreter import this version.
        for name, python in (("this", [sys.executable]), ("the other", [args.python, "-E"])):
            command = [*python, "-c", WORKER, model, texts / "valid.txt", path]
            seconds = float(subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout)
            lost = compare_logits(expected, Logits(open_model(str(path)), windows, CPU))["kl_divergence"]
            print(f"| {name} | {seconds / args.layers:.1f} | {lost:.5f} |", flush=True)


if __name__ == "__main__":
    main()
