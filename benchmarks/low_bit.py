"""How much of a fine-tune survives in a GGUF, by held-out loss: python -m benchmarks.low_bit GSM8K_FOLDER [--steps 200]

Every config keeps its own learning rate. Finished runs are kept in --work and not repeated.
"""

import argparse
import json
from pathlib import Path

import lowprec
from benchmarks.random_models import SMALL

RUNS = ("qat", "qlora", "qlora-gptq")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--work", type=Path, default=Path("runs/low-bit"))
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    work = args.work / str(args.steps)

    def run(name, recipe, config, *overrides):
        if not (report := work / name / "report.json").exists():
            lowprec.run(recipe, config, [*overrides, "device=cpu", f"output_dir={work / name}", "overwrite=true"])
        return json.loads(report.read_text())

    def held_out(section):
        return f"{section}.source={args.data / 'test.jsonl'}", f"{section}.max_examples=24"

    def finetune(config, *more, name=None):
        data = f"dataset.source={args.data / 'train.jsonl'}", f"dataset.max_examples={2 * args.steps}"
        settings = "batch_size=2", "shuffle=false", "keep_last_n_checkpoints=0"
        return run(
            name or config, "finetune", config, f"model={SMALL}", *data, *held_out("dataset_val"), *settings, *more
        )

    def loss(name):
        return run(f"{name}-loss", "evaluate", None, f"model={work / name}", *held_out("dataset"))["loss"]

    def quantized(name, model, *settings):
        run(name, "quantize", None, f"model={model}", *settings)
        return loss(name)

    print("| Model | Held-out loss |\n|---|---|")
    if "qat" in args.only:
        whole, _ = finetune("full")["val_loss"], finetune("qat")
        rounded, trained = quantized("rtn", work / "full", "quantizer.format=q4_0", "quantizer.method=rtn"), loss("qat")
        print(f"| `full` | {whole:.4f} |\n| `full`, then `rtn` | {rounded:.4f} |\n| `qat` | {trained:.4f} |")
        print(f"| Share of the gap recovered | {(rounded - trained) / (rounded - whole):.0%} |", flush=True)
    for name in (name for name in args.only if name.startswith("qlora")):
        report = finetune("qlora", f"lora.base_method={'gptq' if name == 'qlora-gptq' else 'rtn'}", name=name)
        before, after = report["initial_val_loss"], report["val_loss"]
        base, tuned = quantized("base-gguf", SMALL), quantized(f"{name}-gguf", work / name)
        print(f"| `{name}`'s base | {before:.4f} |\n| With its adapter | {after:.4f} |")
        print(f"| The original, quantized | {base:.4f} |\n| `{name}`'s result, quantized | {tuned:.4f} |")
        print(f"| Share of the adapter's gain | {(base - tuned) / (before - after):.0%} |", flush=True)


if __name__ == "__main__":
    main()
