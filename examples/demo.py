"""Teach a small encoder to sort support messages, quantize it to GGUF, and score it beside two baselines.

The bundled data is synthetic: 64 messages with four labels. Each is scored by a model that did not learn it.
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


if __name__ == "__main__":
    tune("Fine-tune", "finetune", "--config", "task", f"output_dir={TUNED}", "overwrite=true")
    tune("Quantize", "quantize", f"model={TUNED}", f"output_dir={GGUF}", "overwrite=true")
    tune("Ask", "generate", f"model={GGUF}", "prompt=My package is two weeks late.")

    report = json.loads(Path(TUNED, "report.json").read_text(encoding="utf-8"))
    scores = {
        "The commonest label": report["baselines"]["majority"],
        "TF-IDF": report["baselines"]["tfidf"],
        "Fine-tuned": report["scores"]["exact_match"],
    }
    print(f"\n== Right answers to {report['scored_examples']} messages, cross-validated ({TUNED}/report.html has more)")
    for name, score in scores.items():
        print(f"{name:<22}{score:>5.0%}")
