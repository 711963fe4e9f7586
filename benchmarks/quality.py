"""Held-out loss of each precision setting against fp32, on SmolLM2-135M-Instruct and GSM8K.

    python -m benchmarks.quality GSM8K_FOLDER [--steps 200] [--only fp32 bf16] [--plot docs/quality.svg] [KEY=VALUE ...]

Finished runs are kept in --work and not repeated. Each KEY=VALUE goes to every run, so give those another --work.
"""

import argparse
import json
from pathlib import Path

import lowprec

VARIANTS = {
    "fp32": ["dtype=fp32", "optimizer._component_=torch.optim.AdamW"],
    "bf16": ["dtype=bf16"],
    "fp16": ["dtype=fp16"],
    "bf16, 8-bit state": ["dtype=bf16", "optimizer.state_bits=8"],
    "bf16, int8 products": ["dtype=bf16", "compute_dtype=int8"],
    "bf16, the last third": ["dtype=bf16", "train_layers=10"],
    "bf16, Kahan": ["dtype=bf16", "optimizer.rounding=kahan"],
    "bf16, rounded to nearest": ["dtype=bf16", "optimizer.rounding=nearest"],
}
COMMON = [
    *("device=cpu", "shuffle=false", "batch_size=2", "run_val_every_n_steps=40"),
    *("optimizer.lr=2e-5", "optimizer.weight_decay=0", "lr_scheduler.name=constant", "keep_last_n_checkpoints=0"),
    *("dataset_val.max_examples=24", "overwrite=true"),
]


def curve(name, data, work, steps, keys):
    folder = work / str(steps) / name.replace(", ", "-").replace(" ", "-")
    if not (folder / "report.json").exists():
        sources = [f"dataset.source={data / 'train.jsonl'}", f"dataset_val.source={data / 'test.jsonl'}"]
        length = [f"max_steps={steps}", f"dataset.max_examples={2 * steps}"]
        lowprec.run("finetune", overrides=[*COMMON, *sources, *length, *VARIANTS[name], *keys, f"output_dir={folder}"])
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line["val_loss"] for line in lines if "val_loss" in line}


def plot(curves, path):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "lowprec"}
    _, axes = plt.subplots(figsize=(6.4, 3.2), layout="constrained")
    for index, (name, losses) in enumerate(curves.items()):
        style = {"color": "0.8", "linewidth": 6} if name == "fp32" else {"marker": " x+13."[index], "linewidth": 1}
        axes.plot(list(losses), list(losses.values()), label=name, **style)
    axes.set(xlabel="step", ylabel="held-out loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    plt.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--work", type=Path, default=Path("runs/quality"))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_intermixed_args()
    curves = {name: curve(name, args.data, args.work, args.steps, args.keys) for name in args.only}
    print(f"| Held-out loss | step 0 | step {args.steps} | against the first |\n|---|---|---|---|")
    first = curves[args.only[0]][args.steps]
    for name, losses in curves.items():
        print(f"| {name} | {losses[0]:.4f} | {losses[args.steps]:.4f} | {losses[args.steps] - first:+.4f} |")
    if args.plot:
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
