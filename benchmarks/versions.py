"""Start-up, decoding and `evaluate` beside another version: python -m benchmarks.versions CHECKOUT MODEL TEST_FILE

CHECKOUT has its kernels built. MODEL is a causal LM that was tuned on Banking77, and TEST_FILE has rows of that.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def tune(tree, *words):
    """The seconds of a whole command, and its report."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, "-m", "lowprec", "run", *words, f"output_dir={folder}"]
        subprocess.run(command, cwd=tree, check=True, capture_output=True)
        return time.perf_counter() - began, json.loads(Path(folder, "report.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkout", "model", "test_file"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    free = ("generate", f"model={args.model}", "as_trained=false", "prompt=Tell me a story.", "temperature=1")
    long = (*free, "min_new_tokens=200", "max_new_tokens=200")
    with args.test_file.open(encoding="utf-8", newline="") as file:
        labels = json.dumps(sorted({row["category"] for row in csv.DictReader(file)}))
    scored = ("evaluate", f"model={args.model}", f"dataset.source={args.test_file}", f"generation.choices={labels}")
    scored += ("metric=exact_match", "dataset.column_map.input=text", "dataset.column_map.output=category")
    parts = {
        "One token, from the start": lambda tree: tune(tree, *free, "max_new_tokens=1")[0],
        "1,000 decoded tokens": lambda tree: 1000 / tune(tree, *long)[1]["decode_tokens_per_second"],
        "evaluate, held to the labels": lambda tree: tune(tree, *scored)[0],
    }
    print("| Seconds for | This version | The other | Speed against it |\n|---|---|---|---|")
    for name, part in parts.items():
        rounds = 1 if name.startswith("evaluate") else args.rounds
        ours, theirs = zip(*((part(None), part(args.checkout)) for _ in range(rounds)), strict=True)
        ours, theirs = statistics.median(ours), statistics.median(theirs)
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
