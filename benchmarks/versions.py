"""This lowprec beside another: whether the results are the same bytes, and how fast each is.

    python -m benchmarks.versions OTHER_PYTHON GSM8K_FOLDER [--only bytes speed]

OTHER_PYTHON is the interpreter of an environment that has the other version installed.
"""

import argparse
import hashlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.random_models import SMALL
from lowprec.gguf.container import Container

# Runs each job that it is sent, and answers with the report and the steps' times.
WORKER = """
import contextlib, json, pathlib, sys, lowprec
for line in sys.stdin:
    recipe, config, overrides, folder = json.loads(line)
    with contextlib.redirect_stdout(sys.stderr):
        report = lowprec.run(recipe, config, [*overrides, f"output_dir={folder}"])
    log = pathlib.Path(folder, "metrics.jsonl")
    steps = [json.loads(step) for step in log.read_text().splitlines()] if log.exists() else []
    print(json.dumps([report, [step for step in steps if "seconds" in step]], default=str), flush=True)
"""


class Version:
    def __init__(self, python, folder):
        folder.mkdir()
        self.folder, self.runs = folder, 0
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": (folder / "log").open("w")}
        self.worker = subprocess.Popen([python, "-c", WORKER], cwd=folder, text=True, **pipes)

    def run(self, recipe, config, *overrides):
        self.runs += 1
        output = self.folder / str(self.runs)
        print(json.dumps([recipe, config, overrides, str(output)]), file=self.worker.stdin, flush=True)
        if not (answer := self.worker.stdout.readline()):
            sys.exit((self.folder / "log").read_text()[-2000:])
        return output, *json.loads(answer)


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
    jobs = {f"finetune, {config}": ("finetune", config, *training) for config in ("full", "lora", "qlora", "qat")}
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
        folders = [version.run(*job)[0] for version in versions]
        print(f"| {title} | {len(set(map(tensor_digest, folders))) == 1} |", flush=True)
    for title, name in (("bf16", model), ("q4_0", folders[0])):
        sampled = ("generate", None, f"model={name}", "temperature=1", "top_p=0.95", "min_new_tokens=100")
        answers = {version.run(*sampled)[1]["completion"] for version in versions}
        print(f"| a sampled answer, {title} | {len(answers) == 1} |", flush=True)


def compare_speed(versions, data, rounds):
    file = versions[0].run("quantize", None, f"model={SMALL}", "quantizer.format=q4_0", "quantizer.method=rtn")[0]
    training = f"model={SMALL}", f"dataset.source={data}", "dataset.max_examples=12", "batch_size=4", "shuffle=false"
    decoding = f"model={file}", "prompt=" + "Why is the sky blue? " * 60, "min_new_tokens=256"

    def step_speed(_, steps):
        return sum(step["tokens"] for step in steps[1:]) / sum(step["seconds"] for step in steps[1:])

    races = {
        "full": (("finetune", "full", *training), step_speed),
        "lora": (("finetune", "lora", *training), step_speed),
        "prompt": (("generate", None, *decoding), lambda report, _: report["prompt_tokens_per_second"]),
        "decoding": (("generate", None, *decoding), lambda report, _: report["decode_tokens_per_second"]),
    }
    print("| Job | tokens/s | The other's | Median ratio |\n|---|---|---|---|")
    for title, (job, speed) in races.items():
        speeds = {version: [] for version in versions}
        for turn in range(rounds):
            for version in versions[:: 1 if turn % 2 else -1]:
                speeds[version].append(speed(*version.run(*job)[1:]))
        ours, theirs = speeds.values()
        ratio = statistics.median(one / other for one, other in zip(ours, theirs, strict=True))
        print(
            f"| {title} | {statistics.median(ours):.0f} | {statistics.median(theirs):.0f} | {ratio:.3f} |", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("data", type=Path, help="a folder with train.jsonl")
    parser.add_argument("--only", nargs="+", choices=["bytes", "speed"], default=["bytes", "speed"])
    parser.add_argument("--model", default=SMALL, help="for the bytes; a smaller one is quicker")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    data = (args.data / "train.jsonl").resolve()
    with tempfile.TemporaryDirectory() as folder:
        versions = Version(sys.executable, Path(folder, "this")), Version(args.python, Path(folder, "other"))
        if "bytes" in args.only:
            compare_bytes(versions, data, args.model)
        if "speed" in args.only:
            compare_speed(versions, data, args.rounds)


if __name__ == "__main__":
    main()
