"""What each objective learns on public data: python -m benchmarks.learning DATA [KEY=VALUE ...] [--only dpo ...]

DATA holds gsm8k/pairs.jsonl, restaurants/{train,test}.jsonl and banking77/{ten_each,test}.csv. A KEY=VALUE goes to the
objective's run. Finished runs are kept in --work and not repeated.
"""

import argparse
import csv
import json
import re
import time
from pathlib import Path

import lowprec
from benchmarks.random_models import SMALL
from lowprec.scoring.scores import format_interval, share_interval

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Of the restaurants' training rows: those whose answers are shown, those that only give a reward, and the rest.
BOOKINGS = {"shown": slice(100), "rewarded": slice(100, 1600), "spare": slice(1600, None)}
BOOKING_TEMPLATE = "dataset.template.input=Asked for {asked}: {text}", "dataset.template.output={slots}"
GRPO = "grpo.reward=json", "batch_size=4", "max_steps=280", "lr_scheduler.name=linear"
LAST_EPOCH = "val_fraction=0", "metric=[]", "keep_best=false", "patience=null"  # so that both students take equal steps


class Bench:
    def __init__(self, args):
        self.args, self.data, self.work = args, args.data, args.work
        self.work.mkdir(parents=True, exist_ok=True)

    def run(self, name, recipe, config, *overrides):
        """The run's report, with its folder and its minutes from start to end."""
        folder = self.work / re.sub(r"[^\w.=-]+", "-", name)
        if not (record := folder / "benchmark.json").exists():
            began = time.perf_counter()
            report = lowprec.run(recipe, config, [*overrides, "device=cpu", f"output_dir={folder}", "overwrite=true"])
            record.write_text(json.dumps(report | {"minutes": (time.perf_counter() - began) / 60}))
        return json.loads(record.read_text()) | {"folder": folder}

    def train(self, name, config, *overrides):
        """A run of the objective under test, which takes the command line's settings."""
        return self.run(" ".join([name, *self.args.settings]), "finetune", config, *overrides, *self.args.settings)

    def evaluate(self, trained, file, *overrides):
        model = trained["folder"]
        return self.run(
            f"{model.name} on {file.stem}", "evaluate", None, f"model={model}", f"dataset.source={file}", *overrides
        )

    def dpo(self):
        pairs = self.data / "gsm8k/pairs.jsonl"
        report = self.train("dpo", "dpo", f"dataset.source={pairs}", "val_fraction=0.25")
        last = json.loads((report["folder"] / "metrics.jsonl").read_text().splitlines()[-1])
        accuracy, count = last["val_reward_accuracy"], round(len(pairs.read_bytes().splitlines()) / 4)
        row(
            "DPO: held-out pairs in the right order", format_interval(accuracy, share_interval(accuracy, count)), report
        )

    def grpo(self):
        rows = (self.data / "restaurants/train.jsonl").read_bytes().splitlines(keepends=True)
        files = {name: self.work / f"{name}.jsonl" for name in BOOKINGS}
        for name, file in files.items():
            file.write_bytes(b"".join(rows[BOOKINGS[name]]))
        test = files["spare"] if self.args.choosing else self.data / "restaurants/test.jsonl"
        shown = f"dataset.source={files['shown']}", *BOOKING_TEMPLATE, *LAST_EPOCH
        start = self.run("bookings", "finetune", "task", *shown)
        row("Fine-tuned on 100 bookings", score(self.evaluate(start, test, "metric=json")), start)
        for seed in self.args.seeds:
            rewarded = f"model={start['folder']}", f"dataset.source={files['rewarded']}", *BOOKING_TEMPLATE
            tuned = self.train(f"grpo seed={seed}", "grpo", *rewarded, *GRPO, f"seed={seed}")
            row(f"Then GRPO, seed {seed}", score(self.evaluate(tuned, test, "metric=json")), tuned)

    def distillation(self):
        data, test = f"dataset.source={self.data / 'banking77/ten_each.csv'}", self.work / "questions.csv"
        with (self.data / "banking77/test.csv").open(encoding="utf-8", newline="") as file:
            header, *rows = csv.reader(file)
        with test.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows[::4]])  # ten of each label
        teacher = self.run("teacher", "finetune", "task", f"model={TEACHER}", data)
        student, taught_by = (f"model={SMALL}", data, *LAST_EPOCH), f"distillation.teacher={teacher['folder']}"
        students = {
            "Plain fine-tuning": self.run("plain", "finetune", "task", *student),
            "Distillation": self.train("distillation", "task", *student, taught_by),
        }
        for name, trained in students.items():
            report = self.evaluate(trained, test, "metric=exact_match", f"reference={teacher['folder']}")
            row(name, f"{score(report)}; KL from the teacher {report['kl_divergence']:.4f}", trained)
        row("The teacher", score(report, "reference_"), teacher)


def score(report, prefix=""):
    [(name, value)] = report[f"{prefix}scores"].items()
    return format_interval(value, report[f"{prefix}intervals"][name])


def row(name, result, trained):
    print(f"| {name} | {result} | {trained['steps']} | {trained['minutes']:.1f} |", flush=True)


def main():
    objectives = ["dpo", "grpo", "distillation"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--only", nargs="+", choices=objectives, default=objectives)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1], help="of GRPO")
    parser.add_argument("--choosing", action="store_true", help="score GRPO on spare training rows, to choose settings")
    parser.add_argument("--work", type=Path, default=Path("runs/learning"))
    bench = Bench(parser.parse_args())
    print("| Model | Result | Steps | Minutes |\n|---|---|---|---|")
    for name in bench.args.only:
        getattr(bench, name)()


if __name__ == "__main__":
    main()
