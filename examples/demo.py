"""Teach SmolLM2-135M-Instruct to sort support messages, quantize it to GGUF, and score it before and after.

The bundled data is synthetic: 64 messages with four labels. A quarter of them are held out for the scores.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path

TUNED, GGUF = "runs/demo/tuned", "runs/demo/gguf"


def tune(title, *words):
    print(f"\n== {title}\n$ tune run {shlex.join(words)}", flush=True)
    if code := subprocess.run([sys.executable, "-m", "lowprec", "run", *words]).returncode:
        sys.exit(code)


def report(folder):
    return json.loads(Path(folder, "report.json").read_text(encoding="utf-8"))


if __name__ == "__main__":
    task = ("--config", "task", "val_fraction=0.25")
    tune("Fine-tune", "finetune", *task, f"output_dir={TUNED}", "overwrite=true")
    tune("Quantize", "quantize", f"model={TUNED}", f"output_dir={GGUF}", "overwrite=true")
    tune("Ask", "generate", f"model={GGUF}", "prompt=My package is two weeks late.")

    tuned, quantized = report(TUNED), report(GGUF)
    stages = {"Untuned": tuned["initial_scores"], "Fine-tuned": tuned["scores"], "In 8 bits": quantized["scores"]}
    print(f"\n== Right answers to {tuned['scored_examples']} held-out messages ({TUNED}/report.html has more)")
    for stage, scores in stages.items():
        print(f"{stage:<12}{scores['exact_match']:>5.0%}")
