"""This lowprec beside another: whether the results are the same bytes, and how fast each is.

    python -m benchmarks.versions OTHER_PYTHON GSM8K_FOLDER [--only bytes full lora ...] [--banking77 FOLDER]

OTHER_PYTHON is the interpreter of an environment that has the other version installed. Sharing prefixes and fusing
LoRA change the last bits, so for the bytes the first is off, and the second is kept off by dropout.
"""

import argparse
import contextlib
import csv
import hashlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.random_models import SMALL
from lowprec.gguf.container import Container

# Runs each job that it is sent, and answers with the report and the steps' times. It waits for its turn at each step.
WORKER = """
import contextlib, json, pathlib, resource, sys, lowprec
from lowprec.training import loop
def in_turn(*arguments, step=loop.train_step):
    print("step", file=sys.__stdout__, flush=True), input()
    return step(*arguments)
loop.train_step = in_turn
for line in sys.stdin:
    recipe, config, overrides, folder = json.loads(line)
    with contextlib.redirect_stdout(sys.stderr):
        report = lowprec.run(recipe, config, [*overrides, f"output_dir={folder}"])
    report["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    log = pathlib.Path(folder, "metrics.jsonl")
    steps = [json.loads(step) for step in log.read_text().splitlines()] if log.exists() else []
    print(json.dumps([report, [step for step in steps if "seconds" in step]], default=str), flush=True)
"""


class Version:
    def __init__(self, python, folder):
        folder.mkdir()
        self.folder, self.runs = folder, 0
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": (folder / "log").open("w")}
        own_path = ["-E"] * (python != sys.executable)  # or a PYTHONPATH could make it import this version
        self.worker = subprocess.Popen([python, *own_path, "-c", WORKER], cwd=folder, text=True, **pipes)

    def in_steps(self, recipe, config, *overrides):
        """Yields before each training step, and last of all the folder, the report and the steps."""
        self.runs += 1
        output = self.folder / str(self.runs)
        print(json.dumps([recipe, config, overrides, str(output)]), file=self.worker.stdin, flush=True)
        while (answer := self.worker.stdout.readline()) == "step\n":
            yield None
            print(file=self.worker.stdin, flush=True)
        if not answer:
            sys.exit((self.folder / "log").read_text()[-2000:])
        yield output, *json.loads(answer)

    def run(self, *job):
        return list(self.in_steps(*job))[-1]


def tensor_digest(folder):
    """Of the weights alone: a GGUF's metadata holds the chat template, which may differ."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")) + sorted(folder.glob("adapter/*.safetensors")):
        digest.update(path.read_bytes())
    for file in map(Container, folder.glob("*.gguf")):
        for name in sorted(file.tensors):
            digest.update(name.encode() + file.read(name).tobytes())
    assert digest.digest() != hashlib.sha256().digest(), f"{folder} has no weights"
    return digest.hexdigest()


def compare_bytes(versions, data, model):
    training = f"model={model}", f"dataset.source={data}", "dataset.max_examples=4", "batch_size=2", "max_steps=2"
    calibration = f"calibration.source={data}", "calibration.max_examples=4", "quantizer.distill_tokens=512"
    jobs = {f"finetune, {config}": ("finetune", config, *training) for config in ("full", "qat")}
    adapting = *training, "lora.dropout=0.1", "lora.base_method=rtn"
    jobs |= {f"finetune, {name}": ("finetune", name, *adapting) for name in ("lora", "qlora")}
    for format, method in (("q8_0", "rtn"), ("q4_0", "rtn"), ("iq4_nl", "gptq"), ("q4_0", "distill")):
        settings = f"model={model}", f"quantizer.format={format}", f"quantizer.method={method}"
        jobs[f"quantize, {format} by {method}"] = (
            "quantize",
            None,
            *settings,
            *(calibration if method != "rtn" else ()),
        )
    print("| Job | Same bytes |\n|---|---|")
    for title, job in jobs.items():
        unshared = ["share_prefixes=false"] * (job[0] == "finetune")
        folders = [versions[0].run(*job, *unshared)[0], versions[1].run(*job)[0]]
        print(f"| {title} | {len(set(map(tensor_digest, folders))) == 1} |", flush=True)
    for title, name in (("bf16", model), ("q4_0", folders[0])):
        sampled = ("generate", None, f"model={name}", "temperature=1", "top_p=0.95", "min_new_tokens=100")
        answers = {version.run(*sampled)[1]["completion"] for version in versions}
        print(f"| a sampled answer, {title} | {len(answers) == 1} |", flush=True)


def step_speeds(_, steps):
    return [step["tokens"] / step["seconds"] for step in steps[1:]]


def race_of(title, version, gsm8k, banking77, rounds):
    """A job, how to read its speeds, and how often to run it. In training, a round is a step."""
    training = f"model={SMALL}", "keep_last_n_checkpoints=0", f"max_steps={1 + rounds}"
    if title in ("full", "lora", "qlora"):
        data = f"dataset.source={gsm8k}", f"dataset.max_examples={4 * (1 + rounds)}", "batch_size=4"
        return ("finetune", title, *training, *data), step_speeds, 1
    if title in ("banking77", "labels"):
        path = (banking77 / "ten_each.csv").resolve()
        data = f"dataset.source={path}", "dataset.column_map={input: text, output: category}"
        labels = sorted({row["category"] for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines())})
        listed = "dataset.system=Answer with one of: " + ", ".join(labels), "batch_size=16"
        return (
            ("finetune", "full", *training, *data, *(listed if title == "labels" else ["batch_size=8"])),
            step_speeds,
            1,
        )
    file = version.run("quantize", None, f"model={SMALL}", "quantizer.format=q4_0", "quantizer.method=rtn")[0]
    decoding = (
        f"model={file}",
        "prompt=Tell a story about the numbers " + " ".join(map(str, range(100))),
        "temperature=1",
    )
    key = {"prompt": "prompt_tokens_per_second", "decoding": "decode_tokens_per_second"}[title]
    return ("generate", None, *decoding), lambda report, _: [report[key]], rounds


def compare_speed(title, versions, job, read_speeds, runs):
    speeds, peaks = {version: [] for version in versions}, {}
    for turn in range(runs):
        order = versions[:: 1 if turn % 2 else -1]
        *_, results = zip(*(version.in_steps(*job) for version in order), strict=True)
        for version, (_, report, steps) in zip(order, results, strict=True):
            speeds[version] += read_speeds(report, steps)
            peaks.setdefault(version, report["peak"] * 1024 / 1e9)
    ours, theirs = speeds.values()
    ratio = statistics.median(one / other for one, other in zip(ours, theirs, strict=True))
    memory = " | ".join(f"{peaks[version]:.2f}" for version in versions)
    print(f"| {title} | {statistics.median(ours):.0f} | {statistics.median(theirs):.0f} | {ratio:.3f} | {memory} |")


@contextlib.contextmanager
def both_versions(other_python):
    """In processes of their own for each job, so that the peaks are that job's."""
    with tempfile.TemporaryDirectory() as folder:
        versions = Version(sys.executable, Path(folder, "this")), Version(other_python, Path(folder, "other"))
        yield versions
        for version in versions:
            version.worker.communicate()


def main():
    races = ["full", "lora", "qlora", "prompt", "decoding", "banking77", "labels"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("data", type=Path, help="a folder with train.jsonl")
    parser.add_argument("--banking77", type=Path, help="a folder with ten_each.csv, for the last two races")
    parser.add_argument("--only", nargs="+", choices=["bytes", *races])
    parser.add_argument("--model", default=SMALL, help="for the bytes; a smaller one is quicker")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    data, chosen = (
        (args.data / "train.jsonl").resolve(),
        args.only or ["bytes", *races[: None if args.banking77 else -2]],
    )
    if "bytes" in chosen:
        with both_versions(args.python) as versions:
            compare_bytes(versions, data, args.model)
    print("| Job | tokens/s | The other's | Median ratio | Peak, GB | The other's |\n|---|---|---|---|---|---|")
    for title in filter(races.__contains__, chosen):
        with both_versions(args.python) as versions:
            compare_speed(title, versions, *race_of(title, versions[1], data, args.banking77, args.rounds))


if __name__ == "__main__":
    main()
