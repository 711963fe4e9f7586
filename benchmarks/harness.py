"""lm-eval through the server, against its own transformers backend: python -m benchmarks.harness BANKING77

Needs `lm_eval` on PATH, from `pip install "lm-eval[api,hf]"`. BANKING77 is a folder with that dataset's test.csv, from
which two local tasks are made: choosing among four intents by likelihood, and writing the intent.
"""

import argparse
import csv
import json
import random
import subprocess
import tempfile
from pathlib import Path

import yaml

from benchmarks.random_models import SMALL
from benchmarks.servers import lowprec_server

TASKS = {
    "choosing": {
        "output_type": "multiple_choice",
        "doc_to_choice": "options",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{options[right]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(banking77, count, folder):
    with (banking77 / "test.csv").open(encoding="utf-8", newline="") as file:
        rows = [(row["text"], row["category"].replace("_", " ")) for row in csv.DictReader(file)]
    chance, intents, lines = random.Random(0), {intent for _, intent in rows}, []
    for text, intent in chance.sample(rows, count):
        options = sorted([intent, *chance.sample(sorted(intents - {intent}), 3)])
        lines.append(json.dumps({"text": text, "options": options, "right": options.index(intent)}))
    (data := folder / "questions.jsonl").write_text("\n".join(lines))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, task in TASKS.items():
        task = {"task": name, "doc_to_text": "Question: {{text}}\nTopic:", **common, **task}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))


def run_harness(backend, arguments, folder):
    """Each task's logged samples."""
    command = ["lm_eval", "--model", backend, "--model_args", arguments, "--tasks", ",".join(TASKS), "--device", "cpu"]
    output = ["--include_path", folder, "--output_path", folder / backend, "--log_samples"]
    subprocess.run([*command, "--batch_size", "8", *output], check=True)
    files = {name: next((folder / backend).rglob(f"samples_{name}_*.jsonl")) for name in TASKS}
    return {name: [json.loads(line) for line in file.read_text().splitlines()] for name, file in files.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--dtype", default="auto", help="the server's; transformers runs in fp32")
    parser.add_argument("--questions", type=int, default=25)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_tasks(args.banking77, args.questions, folder := Path(name))
        with lowprec_server(args.model, f"dtype={args.dtype}") as (url, _):
            ours = run_harness("local-completions", f"model={args.model},base_url={url}/v1/completions", folder)
        theirs = run_harness("hf", f"pretrained={args.model},dtype=float32", folder)

    both = (ours, theirs)
    right = [sum(sample["acc"] for sample in each["choosing"]) for each in both]
    rated = [[float(pair[0]) for sample in each["choosing"] for pair in sample["filtered_resps"]] for each in both]
    written = [[sample["filtered_resps"] for sample in each["writing"]] for each in both]
    print(f"Right of {args.questions}: {right[0]:.0f} through the server, {right[1]:.0f} with transformers")
    print(f"Largest difference of a log-likelihood: {max(abs(a - b) for a, b in zip(*rated, strict=True)):.2g}")
    print(f"Written answers that are the same: {sum(a == b for a, b in zip(*written, strict=True))}")


if __name__ == "__main__":
    main()
