"""A DPO step and a GRPO step beside TRL's, in fp32 with PEFT: python -m benchmarks.objectives GSM8K_FOLDER

Both train a LoRA adapter of rank 8 and take turns. Our DPO step includes its share of the reference's pass. The
reward is an answer's length in characters, so that every group has a signal and none is skipped.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import transformers

import lowprec
from benchmarks.contenders import LR, Task
from benchmarks.random_models import SMALL
from benchmarks.train import race
from lowprec.cli.runner import prepare
from lowprec.training import loop
from lowprec.training.objectives.dpo import Dpo

GROUP, NEW_TOKENS = 8, 64


def length(completion, record):
    return len(completion)


def ours(task, turn, objective):
    step, start, reference = loop.train_step, Dpo.start, []

    def timed_start(*arguments):
        began = time.perf_counter()
        start(*arguments)
        reference.append((time.perf_counter() - began) / task.steps)

    def timed(*arguments):
        turn(None)
        line = step(*arguments)
        turn(1, extra=sum(reference))
        return line

    loop.train_step, Dpo.start = timed, timed_start
    settings = {"model": task.model, "dataset.source": task.data, "batch_size": task.batch_size, "shuffle": False}
    settings |= {"dataset.max_examples": task.batch_size * task.steps, "optimizer.lr": LR}
    if objective == "grpo":
        settings |= {"grpo.reward": f"{__file__}:length", "grpo.generation.min_new_tokens": NEW_TOKENS}
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"{key}={value}" for key, value in settings.items()] + [f"output_dir={folder}"]
        predicted = prepare("finetune", objective, overrides).check()["peak_memory_bytes"]
        lowprec.run("finetune", objective, overrides)
    return predicted


def theirs(task, turn, objective):
    import datasets
    import peft
    import trl

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            turn(None)

        def on_step_end(self, *_, **__):
            turn(1)

    def said(role, text):
        return [{"role": role, "content": text}]

    rows = map(json.loads, Path(task.data).read_text(encoding="utf-8").splitlines()[: task.batch_size * task.steps])
    common = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    common |= {"learning_rate": LR, "max_steps": task.steps}
    adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    with tempfile.TemporaryDirectory() as folder:
        if objective == "dpo":
            sides = ("prompt", "user"), ("chosen", "assistant"), ("rejected", "assistant")
            data = [{key: said(role, row[key]) for key, role in sides} for row in rows]
            size = {"per_device_train_batch_size": task.batch_size, "train_sampling_strategy": "sequential"}
            kind, parts = trl.DPOTrainer, {"args": trl.DPOConfig(folder, **size, **common)}
        else:
            data = [{"prompt": said("user", row["question"])} for row in rows]
            size = {"per_device_train_batch_size": task.batch_size * GROUP, "num_generations": GROUP}
            size |= {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}}
            kind, parts = trl.GRPOTrainer, {"args": trl.GRPOConfig(folder, shuffle_dataset=False, **size, **common)}
            parts["reward_funcs"] = lambda completions, **_: [len(each[0]["content"]) for each in completions]
        parts |= {"train_dataset": datasets.Dataset.from_list(data), "peft_config": adapter}
        kind(task.load(), callbacks=[Turns()], **parts).train()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.jsonl and pairs.jsonl")
    parser.add_argument("--only", nargs="+", choices=["dpo", "grpo"], default=["dpo", "grpo"])
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    print("| Objective | Contender | Seconds a step | Peak RSS, GB | Predicted |\n|---|---|---|---|---|")
    for objective in args.only:
        file, batch_size = ("pairs.jsonl", 4) if objective == "dpo" else ("train.jsonl", 2)
        with tempfile.TemporaryDirectory() as work:
            entries = {"TRL": (theirs, objective), "lowprec": (ours, objective)}
            results = race(entries, Task(SMALL, str(args.data / file), batch_size, args.steps), Path(work))
        for name, (speed, peak, predicted, _) in results.items():
            expected = f"{predicted / 1e9:.2f}" if predicted else ""
            print(f"| {objective} | {name} | {1 / speed:.1f} | {peak / 1e9:.2f} | {expected} |", flush=True)


if __name__ == "__main__":
    main()
