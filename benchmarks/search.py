"""Tuning an embedder, beside sentence-transformers' trainer, which needs the `bench` extra.

    python -m benchmarks.search DATA [--only speed banking77 xquad]

DATA holds the folders xquad and banking77. Each run has a process of its own, and the contenders take turns. In
Banking77, a text's document is its label's name. All scores are on the test files.
"""

import argparse
import csv
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, LR = 64, 5e-5
TIMED_STEPS = 3


def ours(source, folder, steps):
    import lowprec

    settings = {"dataset.source": source, "output_dir": folder, "keep_last_n_checkpoints": 0}
    timed = {"max_steps": steps, "val_fraction": 0, "metric": None, "keep_best": False} if steps else {}
    lowprec.run("finetune", "embedding", settings | timed)
    lines = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [line["seconds"] for line in lines if "seconds" in line]


def theirs(source, folder, steps):
    """In fp32 with fused AdamW, since torch's bf16 is many times slower on most CPUs."""
    import datasets
    import sentence_transformers as st
    import transformers
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    ends = [time.perf_counter()]

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    model = st.SentenceTransformer(MODEL, device="cpu")
    rows = datasets.Dataset.from_list([json.loads(line) for line in Path(source).read_text().splitlines()])
    settings = {"per_device_train_batch_size": BATCH, "learning_rate": LR, "optim": "adamw_torch_fused"}
    settings |= {"max_steps": steps or -1, "num_train_epochs": 1, "save_strategy": "no", "report_to": "none"}
    arguments = st.SentenceTransformerTrainingArguments(folder, use_cpu=True, **settings)
    loss = MultipleNegativesRankingLoss(model)
    st.SentenceTransformerTrainer(model, arguments, rows, loss=loss, callbacks=[Timer()]).train()
    model.save(folder)
    return [later - earlier for earlier, later in zip(ends, ends[1:], strict=False)]


CONTENDERS = {"sentence-transformers": theirs, "lowprec": ours}


def in_a_process(name, source, folder, steps=0):
    command = [sys.executable, "-m", "benchmarks.search", "--one", name, str(source), str(folder), str(steps)]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1])


def speed(source, work, rounds):
    results = {name: [] for name in CONTENDERS}
    for turn in range(rounds):
        for name, runs in results.items():
            runs.append(in_a_process(name, source, work / f"{name}-{turn}", TIMED_STEPS))
    for name, runs in results.items():
        seconds = statistics.median(step for run in runs for step in run["seconds"][1:])
        print(f"{name}: {seconds:.2f} s a step, peak {max(run['peak'] for run in runs):.2f} GB", flush=True)


def quality(title, train, test, work, with_peer):
    import lowprec

    def show(name, model):
        settings = {"model": model, "dataset.source": test, "as_trained": False, "overwrite": True}
        report = lowprec.run("evaluate", None, settings | {"output_dir": work / "scores"})
        low, high = report["intervals"]["ndcg"]
        print(f"{title}, {name}: nDCG@10 {report['scores']['ndcg']:.4f} ({low:.3f} to {high:.3f})", flush=True)

    show("untuned", MODEL)
    run = in_a_process("lowprec", train, work / title)
    show(f"lowprec, {len(run['seconds'])} steps in {sum(run['seconds']):.0f} s", work / title)
    for format in ("q8_0", "q4_k_m", "q4_0"):
        settings = {"model": work / title, "quantizer.format": format, "as_trained": False}
        lowprec.run("quantize", None, settings | {"output_dir": work / f"{title}-{format}"})
        show(format, work / f"{title}-{format}")
    if with_peer:
        peer = in_a_process("sentence-transformers", train, work / "peer", len(run["seconds"]))
        show(f"sentence-transformers, the same steps in {sum(peer['seconds']):.0f} s", work / "peer")


def as_search(table, path):
    with table.open(encoding="utf-8") as file:
        rows = [{"query": text, "document": label.replace("_", " ")} for text, label in list(csv.reader(file))[1:]]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def main():
    if sys.argv[1:2] == ["--one"]:
        name, source, folder, steps = sys.argv[2:]
        seconds = CONTENDERS[name](source, folder, int(steps))
        print(json.dumps({"seconds": seconds, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=["speed", "banking77", "xquad"])
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    xquad = [args.data / "xquad" / f"{split}.jsonl" for split in ("train", "test")]
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        if "speed" in args.only:
            speed(xquad[0], work, args.rounds)
        if "banking77" in args.only:
            splits = [
                as_search(args.data / "banking77" / f"{name}.csv", work / f"{name}.jsonl") for name in ("train", "test")
            ]
            quality("banking77", *splits, work, with_peer=True)
        if "xquad" in args.only:
            quality("xquad", *xquad, work, with_peer=False)


if __name__ == "__main__":
    main()
