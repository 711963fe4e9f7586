"""What `task` makes of public sets of labelled texts: the quantized model, on test rows that nothing was chosen on.

    python -m benchmarks.labels DATA_FOLDER [--only banking77 hwu64] [--seeds 3] [KEY=VALUE ...]

The folder holds the files that `SETS` names. Each KEY=VALUE goes to `finetune`: `folds=0 val_fraction=0` takes a third
of the time, and leaves the confidence uncalibrated.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import lowprec

BANKING = ("banking77/ten_each.csv", "banking77/test.csv")
UNLABELLED = "unlabelled.source={data}/banking77/train.csv"
SETS = {  # the training file, the test file, and any keys
    "banking77": BANKING,
    "nlupp": ("nlupp/train.jsonl", "nlupp/test.jsonl"),
    "hwu64": ("hwu64/ten_each.csv", "hwu64/test.csv"),
    "nusax-en": ("nusax/en_train.csv", "nusax/en_test.csv"),
    "nusax-id": ("nusax/id_train.csv", "nusax/id_test.csv"),
    "banking77-unlabelled": (*BANKING, UNLABELLED),
    "banking77-base-unlabelled": (*BANKING, UNLABELLED, "model=sentence-transformers/all-mpnet-base-v2"),
    "snli": ("snli/train.csv", "snli/test.csv", "model=sentence-transformers/all-MiniLM-L6-v2"),
    "snli-causal": ("snli/train.csv", "snli/test.csv"),
}


def measure(data, name, seed, overrides):
    train, test, *keys = SETS[name]
    keys = [f"dataset.source={data / train}", f"seed={seed}", *(key.format(data=data) for key in keys), *overrides]
    with tempfile.TemporaryDirectory() as runs, contextlib.redirect_stdout(sys.stderr):
        began, cpu_began = time.perf_counter(), time.process_time()
        lowprec.run("finetune", "task", [*keys, f"output_dir={runs}/tuned"])
        seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
        size = lowprec.run("quantize", None, {"model": f"{runs}/tuned", "output_dir": f"{runs}/gguf"})["bytes"]
        settings = {"model": f"{runs}/gguf", "dataset.source": data / test, "output_dir": f"{runs}/test"}
        report = lowprec.run("evaluate", None, settings)
    return {
        "Score": 100 * next(iter(report["scores"].values())),
        "TF-IDF": 100 * report["baselines"]["tfidf"],
        "Calibration error": report["calibration_error"],
        "Coverage": 100 * report["coverage"],
        "Precision there": 100 * (report["precision_at_threshold"] or 0),
        "Seconds": seconds,
        "CPU seconds": cpu_seconds,
        "MB": size / 1e6,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    for number, name in enumerate(arguments.only):
        results = [measure(arguments.data, name, seed, arguments.overrides) for seed in range(arguments.seeds)]
        if number == 0:
            print(f"| Data | {' | '.join(results[0])} |\n|---{'|---' * len(results[0])}|")
        means = (statistics.fmean(result[column] for result in results) for column in results[0])
        print(f"| {name} | {' | '.join(f'{mean:.3g}' for mean in means)} |", flush=True)
        print(f"{name}, each seed's score:", *(f"{result['Score']:.1f}" for result in results), file=sys.stderr)


if __name__ == "__main__":
    main()
