"""Training loops to race. Each runs in its own process and calls `turn(tokens)` after every step."""

import tempfile
from dataclasses import dataclass

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import lowprec
from lowprec.cli.runner import prepare
from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.models import open_model
from lowprec.training import loop

LR = 2e-5


@dataclass(frozen=True)
class Task:
    model: str
    data: str
    batch_size: int
    steps: int
    max_seq_len: int | None = None
    device: str = "cpu"

    def batches(self):
        section = DatasetConfig(self.data, max_examples=self.batch_size * self.steps, max_seq_len=self.max_seq_len)
        examples = list(load_examples(section, open_model(self.model).tokenizer, None))
        return [examples[start : start + self.batch_size] for start in range(0, len(examples), self.batch_size)]

    def load(self, dtype=torch.float32, **options):
        return transformers.AutoModelForCausalLM.from_pretrained(self.model, dtype=dtype, **options).train()


def tokens(examples):
    return sum(len(example.input_ids) for example in examples)


def recipe(task, turn, config, *overrides, then=lambda folder: None):
    """The whole recipe, so that its peak memory covers loading and saving."""
    step = loop.train_step

    def timed(*arguments):
        turn(None)
        turn((line := step(*arguments))["tokens"])
        return line

    loop.train_step = timed
    settings = [f"model={task.model}", f"dataset.source={task.data}", f"batch_size={task.batch_size}"]
    settings += [
        f"dataset.max_examples={task.batch_size * task.steps}",
        f"dataset.max_seq_len={task.max_seq_len or 'null'}",
    ]
    settings += [f"device={task.device}", "shuffle=false", f"optimizer.lr={LR}", *overrides]
    with tempfile.TemporaryDirectory() as folder:
        job = prepare("finetune", config, [*settings, f"output_dir={folder}"])
        predicted = job.check()["peak_memory_bytes"]
        job.run()
        then(folder)
    return predicted


def recipe_to_gguf(task, turn, config, *overrides):
    def quantize(folder):
        lowprec.run("quantize", overrides=[f"model={folder}", f"device={task.device}", f"output_dir={folder}/gguf"])

    return recipe(task, turn, config, *overrides, then=quantize)


def padded(task, turn, liger):
    """A padded batch a step with fused AdamW: under autocast, or in pure bf16 with Liger Kernel."""
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    model = task.load(dtype=torch.bfloat16 if liger else torch.float32).to(task.device)
    optimizer = _optimizer(model, drop_in=False)
    for batch in task.batches():
        turn(None)
        # The padding is on the right, so causal attention needs no mask and keeps its fastest kernel.
        ids = pad_sequence([example.input_ids for example in batch], True, 0).to(task.device)
        labels = pad_sequence([example.labels for example in batch], True, -100).to(task.device)
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=not liger):
            loss = model(ids, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        turn(tokens(batch))


def _optimizer(model, drop_in):
    if drop_in:
        return lowprec.optim.AdamW(lowprec.accelerate(model, torch.bfloat16).parameters(), LR)
    return torch.optim.AdamW(model.parameters(), LR, fused=True)


def plain(task, turn, per_pass=1, drop_in=False, dtype=torch.float32):
    """transformers with no padding, and fused AdamW."""
    model = task.load().to(dtype)
    optimizer = _optimizer(model, drop_in)
    for batch in task.batches():
        turn(None)
        trained = sum(int((example.labels >= 0).sum()) for example in batch)
        for start in range(0, len(batch), per_pass):
            rows = [(e.input_ids, e.labels, torch.arange(len(e.labels))) for e in batch[start : start + per_pass]]
            ids, labels, positions = (torch.cat(column)[None] for column in zip(*rows, strict=True))
            model(
                ids, labels=labels, position_ids=positions, use_cache=False, num_items_in_batch=trained
            ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        turn(tokens(batch))


def _fit(kind, settings, task, turn, per_pass, **parts):
    import datasets

    batches = task.batches()

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            turn(None)

        def on_step_end(self, args, state, *_, **__):
            turn(tokens(batches[state.global_step - 1]))

    rows = [{"input_ids": e.input_ids.tolist(), "labels": e.labels.tolist()} for batch in batches for e in batch]
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.model)
    with tempfile.TemporaryDirectory() as folder:
        arguments = settings(
            folder,
            per_device_train_batch_size=per_pass,
            gradient_accumulation_steps=task.batch_size // per_pass,
            train_sampling_strategy="sequential",
            **{"num_train_epochs": 1, "learning_rate": LR, "max_grad_norm": 0, "optim": "adamw_torch_fused"},
            **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []},
        )
        parts |= {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
        kind(
            args=arguments, callbacks=[Turns()], data_collator=transformers.DataCollatorForSeq2Seq(tokenizer), **parts
        ).train()


def trainer(task, turn, drop_in=False):
    """transformers' Trainer, two padded examples a pass."""
    model = task.load()
    parts = {"model": model, "optimizers": (_optimizer(model, drop_in), None)}
    _fit(transformers.Trainer, transformers.TrainingArguments, task, turn, 2, **parts)


def sft(task, turn, lora=False, nf4=False):
    """TRL in fp32, which is its fastest dtype without bf16 hardware, and with no recomputation."""
    import peft
    import trl

    four_bit = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = task.load(**({"quantization_config": four_bit, "device_map": "cpu"} if nf4 else {}))
    adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    _fit(trl.SFTTrainer, trl.SFTConfig, task, turn, task.batch_size, model=model, peft_config=adapter)
