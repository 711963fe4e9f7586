"""The runs that these fixtures record. Each works in a folder that holds `model/` and the data files."""

import hashlib
import json

import lowprec

SYSTEM = "Name the team."
LABELS = ["billing", "login", "shipping"]
_TASK = [
    *("dataset.source=tickets.jsonl", f"dataset.system={SYSTEM}", "dataset.template.input=Ticket: {text}"),
    *("dataset.column_map.output=team", "lr_scheduler.num_warmup_steps=0", "optimizer.lr=1e-2"),
]
FINETUNES = {
    "task": ("task", [*_TASK, "val_fraction=0.25"]),
    "task-dataset-val": ("task", [*_TASK, "dataset_val.source=new_tickets.jsonl", "lora.rank=4"]),
    "dpo": ("dpo", ["dataset.source=pairs.jsonl", "lora.rank=4", "optimizer.lr=1e-3"]),
    "gptq-base": (
        "qlora",
        ["dataset.source=train.jsonl", "lora.rank=4", "lora.base_method=gptq", "optimizer.lr=1e-3"],
    ),
}
STEPS, SAVED_STEP = 4, 2
PLACE = "/FILES"  # stands for the folder of a run, wherever the release wrote its absolute path


def finetune(name, output_dir, *more):
    config, settings = FINETUNES[name]
    common = ["model=model", f"max_steps={STEPS}", "device=cpu", f"output_dir={output_dir}"]
    return lowprec.run("finetune", config, [*common, *settings, *more])


def loss(model):
    settings = [f"model={model}", "dataset.source=held_out.jsonl", "as_trained=false", "device=cpu", "dtype=fp32"]
    return lowprec.run("evaluate", "evaluation", settings)["loss"]


def relocate(folder, old, new):
    """Change the absolute paths in the text files under `folder`. The digests in each checkpoint follow."""
    for path in [*folder.rglob("*.json"), *folder.rglob("*.yaml")]:
        if old in (text := path.read_text(encoding="utf-8")):
            path.write_bytes(text.replace(old, new).encode())
    for path in folder.rglob("state/state.json"):
        state = json.loads(path.read_bytes())
        for name in state["files"]:
            state["files"][name] = hashlib.sha256((path.parent.parent / name).read_bytes()).hexdigest()
        path.write_text(json.dumps(state), encoding="utf-8")
