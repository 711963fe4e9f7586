"""Read what a run wrote."""

import json

import torch
from safetensors.torch import load_file


def metrics(folder, key):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def report(folder):
    return json.loads((folder / "report.json").read_text())


def weights(folder):
    files = [*folder.glob("*.safetensors"), *folder.glob("adapter/*.safetensors")]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def same_weights(first, second):
    a, b = weights(first), weights(second)
    return bool(a) and a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)
