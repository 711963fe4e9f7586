"""Peak memory and time of preparing a dataset, as the file grows.

    python benchmarks/data_memory.py --megabytes 4 1000 [--format jsonl|json|csv|txt]

Each size is a synthetic file of about 550 characters an example, prepared in a process of its own.
"""

import argparse
import csv
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from lowprec.config import RecipeConfig

WORDS = ["the", "farmer", "sells", "apples", "each", "week", "and", "keeps", "half", "of", "what", "remains", "so"]


def records(megabytes: float) -> Iterator[dict[str, str]]:
    draw, size = random.Random(0), 0
    while size < megabytes * 1e6:
        question, answer = (f"{' '.join(draw.choices(WORDS, k=n))} {draw.randrange(10**6)}" for n in (45, 55))
        size += len(question) + len(answer)
        yield {"question": question, "answer": answer}


def write(path: Path, megabytes: float) -> None:
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(records(megabytes))
        elif path.suffix == ".json":
            file.writelines(("," if n else "[") + json.dumps(record) for n, record in enumerate(records(megabytes)))
            file.write("]")
        else:
            line = json.dumps if path.suffix == ".jsonl" else lambda record: " ".join(record.values())
            file.writelines(line(record) + "\n" for record in records(megabytes))


def prepare(path: Path, model: str) -> tuple[int, float, float]:
    """Tokens, seconds, and this process's peak resident megabytes."""
    from transformers import AutoTokenizer

    from lowprec.data import DatasetConfig
    from lowprec.data.load import load_examples

    tokenizer = AutoTokenizer.from_pretrained(model)
    start = time.perf_counter()
    examples = load_examples(DatasetConfig(str(path)), tokenizer, 2048)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return int(examples.lengths.sum()), seconds, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[4, 1000])
    parser.add_argument("--format", choices=["jsonl", "json", "csv", "txt"], default="jsonl")
    parser.add_argument("--model", default=RecipeConfig.model)
    args = parser.parse_args()
    print("| File, MB | Tokens | Seconds | MB/s | Peak memory, MB |\n|---:|---:|---:|---:|---:|")
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder) / f"data.{args.format}", megabytes)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                tokens, seconds, peak = process.submit(prepare, path, args.model).result()
            size = path.stat().st_size / 1e6
        print(f"| {size:,.0f} | {tokens:,} | {seconds:.1f} | {size / seconds:.2f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
