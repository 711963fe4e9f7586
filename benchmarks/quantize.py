"""KL divergence of our files beside llama.cpp's: python -m benchmarks.quantize DATA [--model M] [--only gptq ...]

DATA holds wikitext2/{valid,test}.txt and gsm8k/test.jsonl. Needs llama-quantize on PATH. Every file is decoded and run
on the first 8 windows of 512 tokens. A format may be a size such as 92MB, which only we can fill. Finished files are
kept in --work and not made again.
"""

import argparse
import functools
import json
import subprocess
import time
from pathlib import Path

import torch

from benchmarks.importance import write_importance
from benchmarks.random_models import SMALL, save_first_layers
from lowprec.compression.quality import Logits, compare_logits
from lowprec.compression.quantizer import QuantizerConfig, quantized_weights
from lowprec.compression.windows import calibration_windows, measuring_windows
from lowprec.data import DatasetConfig
from lowprec.export.files import write_gguf
from lowprec.kernels.close_products import CloseProducts
from lowprec.models import open_model

CPU = torch.device("cpu")
# The method, and whether it is given WikiText-2's validation text, as llama.cpp's importance matrix is.
METHODS = {
    "rtn": ("rtn", False),
    "gptq": ("gptq", True),
    "gptq-own-text": ("gptq", False),
    "distill": ("distill", True),
    "distill-own-text": ("distill", False),
}


def ours(path, source, format, method, text=None):
    calibration = calibration_windows(source, text and DatasetConfig(str(text)))
    sized = {"max_size": format} if is_size(format) else {"format": format}
    quantizer = QuantizerConfig(method=method, **sized)
    weights = quantized_weights(source, quantizer, calibration, CPU, torch.bfloat16)
    write_gguf(path, source, weights, quantizer.chosen_format)


def is_size(format):
    return format[0].isdigit()


def theirs(path, source, format, text):
    whole, importance = path.with_name("f16.gguf"), path.with_name("importance.gguf")
    if not importance.exists():
        ours(whole, source, "f16", "rtn")
        write_importance(importance, source, calibration_windows(source, DatasetConfig(str(text))))
    # Outside its K mixes, we keep these two in Q8_0, so it does too.
    ends = [] if "_k" in format else ["--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0"]
    arguments = ["--imatrix", importance, *ends, whole, path, format, str(torch.get_num_threads())]
    subprocess.run(["llama-quantize", *arguments], check=True, capture_output=True)


def measure(path, source, divergences, make, *arguments):
    if not (record := path.with_suffix(".json")).exists():
        began = time.perf_counter()
        make(path, source, *arguments)
        seconds = time.perf_counter() - began
        record.write_text(json.dumps([path.stat().st_size, seconds, divergences(path)]))
    return json.loads(record.read_text())


def plot(work, path):
    import matplotlib.pyplot as plt

    curves = {}
    for record in work.glob("*-*.json"):
        format, quantizer = record.stem.split("-", 1)
        size, _, divergences = json.loads(record.read_text())
        if is_size(format) or quantizer == "llama.cpp":
            name = f"max_size, {quantizer}" if is_size(format) else quantizer
            curves.setdefault(name, []).append((size / 1e6, *divergences, "" if is_size(format) else format.upper()))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "lowprec"}
    figure, panels = plt.subplots(1, 2, figsize=(7.2, 3.2), layout="constrained", sharey=True)
    for column, (axes, text) in enumerate(zip(panels, ("WikiText-2", "GSM8K"), strict=True), 1):
        for name, points in sorted(curves.items()):
            points.sort()
            style = "s" if name == "llama.cpp" else "o-"
            axes.plot([point[0] for point in points], [point[column] for point in points], style, label=name)
            for point in points:
                axes.annotate(point[-1], (point[0], point[column]), (5, 2), textcoords="offset points", fontsize=7)
        axes.set(title=text, xlabel="MB")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="KL divergence", ylim=0)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    plt.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--formats", nargs="+", default=["q4_0", "iq4_nl"])
    parser.add_argument("--only", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--work", type=Path, default=Path("runs/quantizers"))
    parser.add_argument("--layers", type=int, help="cut the model to its first layers")
    parser.add_argument("--plot", type=Path, help="draw KL against size, for all files of this model in --work")
    args = parser.parse_args()
    work = args.work / (Path(args.model).name + (f"-{args.layers}" if args.layers else ""))
    work.mkdir(parents=True, exist_ok=True)
    source = open_model(save_first_layers(work / "model", args.model, args.layers) if args.layers else args.model)
    valid = args.data / "wikitext2/valid.txt"
    rows = map(json.loads, (args.data / "gsm8k/test.jsonl").read_text(encoding="utf-8").splitlines())
    (work / "gsm8k.txt").write_text(
        "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows), encoding="utf-8"
    )
    files = args.data / "wikitext2/test.txt", work / "gsm8k.txt"
    texts = [measuring_windows(source, DatasetConfig(str(file))) for file in files]
    expected = functools.cache(lambda: [Logits(source, text, CPU) for text in texts])

    def divergences_of(path):
        with CloseProducts():
            found = (Logits(open_model(str(path)), text, CPU) for text in texts)
            return [compare_logits(*pair)["kl_divergence"] for pair in zip(expected(), found, strict=True)]

    print("| Format | Quantizer | MB | seconds | KL, WikiText-2 | ratio | KL, GSM8K | ratio |\n" + "|---" * 8 + "|")
    for format in args.formats:
        jobs = {} if is_size(format) else {"llama.cpp": (theirs, format, valid)}
        jobs |= {name: (ours, format, METHODS[name][0], valid if METHODS[name][1] else None) for name in args.only}
        first = None
        for name, job in jobs.items():
            size, seconds, divergences = measure(work / f"{format}-{name}.gguf", source, divergences_of, *job)
            first = first or divergences
            cells = " | ".join(f"{kl:.4f} | {kl / peer:.2f}" for kl, peer in zip(divergences, first, strict=True))
            print(f"| {format} | {name} | {size / 1e6:.1f} | {seconds:.0f} | {cells} |", flush=True)
    if args.plot:
        plot(work, args.plot)


if __name__ == "__main__":
    main()
