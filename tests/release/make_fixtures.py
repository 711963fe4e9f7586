"""Write `files/` with release 0.1.0 (commit cf72cc3). They are never written with a later version.

Install that commit in an environment of its own, and run this file with its Python, from outside any checkout:

    LOWPREC_ISA=portable OMP_NUM_THREADS=1 python path/to/tests/release/make_fixtures.py
"""

import contextlib
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import commands
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import lowprec
from lowprec.kernels import kernel_set

HERE = Path(__file__).resolve().parent
FILES = HERE / "files"


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def write_inputs():
    folder = lowprec.testing.tiny_model("model")
    config = AutoConfig.from_pretrained(folder)
    config.update({"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1})
    config.update({"head_dim": 16, "initializer_range": 0.15})
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name, numbers in (("train.jsonl", range(24)), ("held_out.jsonl", range(50, 56))):
        rows = ({"input": f"what is {n}?", "output": "it is a number. " * (1 + n * 5 % 7)} for n in numbers)
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def name_base_relatively(adapter):
    """An adapter names its base by absolute path. These must open anywhere, and a checkpoint's digest follows."""
    settings = adapter / "adapter_config.json"
    write_json(settings, json.loads(settings.read_bytes()) | {"base_model_name_or_path": "model"})
    if (state_file := adapter / "state" / "state.json").exists():
        state = json.loads(state_file.read_bytes())
        state["files"][settings.name] = hashlib.sha256(settings.read_bytes()).hexdigest()
        write_json(state_file, state)


def record_finetunes():
    """Keep each run's middle checkpoint, and the weights and losses that resuming it gave."""
    losses = {}
    for config in commands.FINETUNES:
        commands.finetune(config, f"{config}-run", f"save_every_n_steps={commands.SAVED_STEP}")
        checkpoint = FILES / "checkpoints" / config
        shutil.copytree(f"{config}-run/checkpoints/step-{commands.SAVED_STEP:06}", checkpoint)
        if "lora" in config:
            name_base_relatively(checkpoint)
        losses[config] = commands.finetune(config, config, f"resume_from_checkpoint={checkpoint}")["loss"]
        weights = "adapter/adapter_model.safetensors" if "lora" in config else "model.safetensors"
        shutil.copyfile(f"{config}/{weights}", FILES / "resumed" / f"{config}.safetensors")
    shutil.copytree("qlora/adapter", FILES / "adapter")
    name_base_relatively(FILES / "adapter")
    shutil.copyfile("lora/recipe.yaml", FILES / "recipe.yaml")
    return losses


def record_quantizers():
    divergences = {}
    for name in commands.QUANTIZERS:
        divergences[name] = commands.quantize(name, name)["kl_divergence"]
        shutil.copyfile(f"{name}/model.gguf", FILES / "gguf" / f"{name}.gguf")
    return divergences


def main():
    assert lowprec.__version__ == "0.1.0" and kernel_set(torch.device("cpu")) == "portable"
    shutil.rmtree(FILES, ignore_errors=True)
    for folder in ("checkpoints", "resumed", "gguf"):
        (FILES / folder).mkdir(parents=True)
    with contextlib.chdir(FILES):
        write_inputs()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copytree(FILES, scratch, dirs_exist_ok=True)
        results = {"final_loss": record_finetunes(), "kl_divergence": record_quantizers()}
    with contextlib.chdir(FILES):
        stored = ["model", "adapter", *(f"checkpoints/{config}" for config in commands.FINETUNES)]
        stored += [f"gguf/{name}.gguf" for name in commands.QUANTIZERS]
        results["held_out_loss"] = {model: commands.loss(model) for model in stored}
        results["answer"] = {model: commands.sample(model) for model in ("model", "gguf/gptq-q4_0.gguf")}
    write_json(FILES / "results.json", results)


if __name__ == "__main__":
    main()
