"""`predict` as a table grows, and what reviewing its unsure rows gains: python -m benchmarks.predict BANKING77 MODEL

MODEL is a classifier that was trained on ten_each.csv. `size` times CSV and xlsx files, each in a process of its own.
`review` labels 300 rows of train.csv that need review, or 300 at random, trains again, and scores on test.csv.
`suspects` changes 5% of the labels of the ten_each.csv in the folder, such as HWU64's, and looks for them.
"""

import argparse
import csv
import itertools
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openpyxl

import lowprec

ADDED = 300
PEAK = "import resource, sys, lowprec.cli as c; c.main(sys.argv[1:]); print(resource.getrusage(0).ru_maxrss / 1e3)"


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def size(data, model, counts, work):
    texts = [row["text"] for row in read(data / "train.csv")]
    for suffix, count in itertools.product(("csv", "xlsx"), counts):
        rows = [("id", "text"), *zip(map("{:08}".format, range(count)), itertools.cycle(texts))]
        path = work / f"{count}.{suffix}"
        if suffix == "csv":
            with path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(rows)
        else:
            sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
            for row in rows:
                sheet.append(row)
            book.save(path)
        words = ["run", "predict", f"model={model}", f"dataset.source={path}", f"output_dir={path}.out"]
        began = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", PEAK, *words], capture_output=True, text=True, check=True)
        seconds, peak = time.perf_counter() - began, float(done.stdout.split()[-1])
        print(f"{count:,} rows of {suffix}: {seconds:.0f} s, peak {peak:.0f} MB", flush=True)


def review(data, model, seeds, work):
    first = read(data / "ten_each.csv")
    known = {row["text"] for row in first}
    pool = [row for row in read(data / "train.csv") if row["text"] not in known]
    guesses = lowprec.load(model).predict([row["text"] for row in pool])
    flagged = [row for row, guess in zip(pool, guesses, strict=True) if guess["needs_review"]]
    for name, rows in (("needs_review", flagged), ("at random", pool)):
        scores = []
        for seed in range(seeds):
            settings = {"dataset.source": first + random.Random(seed).sample(rows, ADDED), "seed": seed, "folds": 0}
            settings |= {"dataset_val.source": data / "test.csv", "output_dir": work / f"{name}-{seed}"}
            scores.append(lowprec.run("finetune", "task", settings)["scores"]["exact_match"])
        print(f"{ADDED} more rows, {name}: {statistics.fmean(scores):.1%}", [round(score, 4) for score in scores])


def suspects(data, seeds, work):
    for seed in range(seeds):
        rows, chance = read(data / "ten_each.csv"), random.Random(seed)
        column = list(rows[0])[-1]
        labels, flipped = sorted({row[column] for row in rows}), chance.sample(rows, len(rows) // 20)
        for row in flipped:
            row[column] = chance.choice([label for label in labels if label != row[column]])
        lowprec.run("finetune", "task", {"dataset.source": rows, "seed": seed, "output_dir": work / f"flipped-{seed}"})
        first = {row["text"] for row in read(work / f"flipped-{seed}" / "suspects.csv")[: len(flipped)]}
        found = sum(row["text"] in first for row in flipped)
        print(f"Seed {seed}: {found} of {len(flipped)} changed labels are among as many first suspects", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--only", nargs="+", default=["size", "review"])
    parser.add_argument("--rows", nargs="+", type=int, default=[10_000, 100_000])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "size" in args.only:
            size(args.data, args.model, args.rows, Path(folder))
        if "review" in args.only:
            review(args.data, args.model, args.seeds, Path(folder))
        if "suspects" in args.only:
            suspects(args.data, args.seeds, Path(folder))


if __name__ == "__main__":
    main()
