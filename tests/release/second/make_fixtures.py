"""Write `files/` with the second release (commit ad5afbe). They are never written with a later version.

Install that commit in an environment of its own, and run this file with its Python, from outside any checkout:

    LOWPREC_ISA=portable OMP_NUM_THREADS=1 python path/to/tests/release/second/make_fixtures.py

The runs start from the first release's tiny model, in `../files/model`.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import commands
import torch

import lowprec
from lowprec.kernels import kernel_set

HERE = Path(__file__).resolve().parent
FILES, EARLIER = HERE / "files", HERE.parent / "files"
SUBJECTS = {"billing": "invoice", "login": "password", "shipping": "parcel"}


def tickets(numbers):
    for number in numbers:
        team = commands.LABELS[number % len(commands.LABELS)]
        yield {"text": f"{SUBJECTS[team]} {number}", "team": team}


def write_data():
    pairs = ({"prompt": f"what is {n}?", "chosen": "it is a number.", "rejected": "no. " * n} for n in range(1, 17))
    data = {"tickets": tickets(range(48)), "new_tickets": tickets(range(60, 66)), "pairs": pairs}
    for name, rows in data.items():
        (FILES / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def record_finetunes():
    """Keep each run's middle checkpoint and its last loss, one finished run, and one adapter."""
    losses = {}
    for name in commands.FINETUNES:
        losses[name] = commands.finetune(name, name, f"save_every_n_steps={commands.SAVED_STEP}")["loss"]
        shutil.copytree(f"{name}/checkpoints/step-{commands.SAVED_STEP:06}", FILES / "checkpoints" / name)
    shutil.copytree("task", FILES / "run", ignore=shutil.ignore_patterns("checkpoints", "report.html", ".*"))
    shutil.copytree("gptq-base/adapter", FILES / "adapter")
    return losses


def main():
    assert kernel_set(torch.device("cpu")) == "portable"
    shutil.rmtree(FILES, ignore_errors=True)
    FILES.mkdir()
    write_data()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copytree(EARLIER, scratch, dirs_exist_ok=True, ignore=shutil.ignore_patterns("adapter", "checkpoints"))
        shutil.copytree(FILES, scratch, dirs_exist_ok=True)
        results = {"final_loss": record_finetunes()}
        lowprec.run("quantize", "quantization", ["model=task", "quantizer.format=q8_0", "device=cpu", "output_dir=q"])
        shutil.copyfile("q/model.gguf", FILES / "task.gguf")
        stored = ["run", "adapter", "task.gguf", *(f"checkpoints/{name}" for name in commands.FINETUNES)]
        results["held_out_loss"] = {model: commands.loss(FILES / model) for model in stored}
        commands.relocate(FILES, str(Path.cwd()), commands.PLACE)
    (FILES / "results.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
