import json
import math

import pytest
import torch

from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.models import open_model
from lowprec.training.objectives.dpo import Dpo
from tests.training.outputs import metrics, report, same_weights
from tests.training.test_objectives import RESUME, gradient_norm, in_float64, log_prob

ROWS = [
    {"prompt": f"what is {n}?", "chosen": "it is a number. " * (1 + n % 3), "rejected": "no" * (n + 1)}
    for n in range(8)
]
STEADY = ["dtype=fp32", "shuffle=false", "lr_scheduler.name=constant", "max_tokens_per_pass=120"]


@pytest.fixture
def pairs(tmp_path):
    (path := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return path


@pytest.fixture
def dpo(finetune, pairs):
    return lambda name, *settings, **options: finetune(
        name, f"dataset.source={pairs}", "dpo.beta=0.1", *settings, **options
    )


@pytest.fixture
def second_step(dpo):
    """The model after one step, and the loss and gradient norm of the next, at which it differs from the reference."""
    once = dpo("once", *STEADY, "dpo.sft_weight=0.5", "max_steps=1")
    twice = dpo("twice", *STEADY, "dpo.sft_weight=0.5", "max_steps=2")
    return once, {key: metrics(twice, key)[1] for key in ("loss", "grad_norm", "reward_margin", "reward_accuracy")}


def test_a_step_equals_float64(second_step, models, pairs):
    folder, ours = second_step
    examples = list(load_examples(DatasetConfig(str(pairs)), open_model(folder).tokenizer, form="pairs"))[8:]
    model, reference = in_float64(folder), in_float64(models("llama"))
    now, before = (torch.stack([log_prob(each, e) for e in examples]).view(-1, 2) for each in (model, reference))
    margins = 0.1 * (now - before.detach()) @ torch.tensor([1.0, -1.0], dtype=torch.float64)
    chosen_tokens = sum((e.labels >= 0).sum() for e in examples[::2])
    loss = -torch.nn.functional.logsigmoid(margins).mean() - 0.5 * now[:, 0].sum() / chosen_tokens
    exact = [loss.item(), gradient_norm(model, loss), margins.mean().item(), (margins > 0).double().mean().item()]
    assert list(ours.values()) == pytest.approx(exact, rel=1e-4)


@pytest.mark.slow
def test_a_step_equals_trls(second_step, models, pairs, tmp_path):
    import transformers
    import trl
    from datasets import Dataset

    folder, ours = second_step
    tokenizer = open_model(folder).tokenizer
    examples = list(load_examples(DatasetConfig(str(pairs)), tokenizer, form="pairs"))[8:]
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(each) for each in (folder, models("llama")))
    settings = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5], "gradient_checkpointing": False}
    config = trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[], **settings)
    tokenizer.pad_token = tokenizer.eos_token
    trainer = trl.DPOTrainer(
        model, reference, config, train_dataset=Dataset.from_list(ROWS), processing_class=tokenizer
    )

    def tokens(chosen, rejected):  # ours, since TRL would also train what the template writes after the end token
        start = int((chosen.labels >= 0).nonzero()[0])
        answers = {
            f"{side}_ids": e.labels[e.labels >= 0].tolist() for side, e in (("chosen", chosen), ("rejected", rejected))
        }
        return {"prompt_ids": chosen.input_ids[:start].tolist(), **answers}

    loss = trainer.compute_loss(model, trainer.data_collator(list(map(tokens, examples[::2], examples[1::2]))))
    assert [ours["loss"], ours["grad_norm"]] == pytest.approx([loss.item(), gradient_norm(model, loss)], rel=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["dtype=fp16", "lora.rank=4", "lora.base_format=q4_0"])
def test_it_learns_and_shares_each_prompt(dpo, kind, capsys):
    folder = dpo(
        "out", kind, "epochs=2", "val_fraction=0.25", "keep_best=true", "metric=f1", "generation.max_new_tokens=2"
    )
    assert metrics(folder, "loss")[0] == pytest.approx(math.log(2), abs=1e-3)
    assert metrics(folder, "val_reward_accuracy")[-1] == 1 and report(folder)["scored_examples"] == 2
    assert report(folder)["computed_tokens"] < 0.8 * report(folder)["tokens"]
    said = capsys.readouterr().err
    assert "of 6 training pair" in said and "of 2 held-out pair" in said and "reward_accuracy 0.0%" not in said
    assert "reward_accuracy 100.0% (95% interval 34.2% to 100.0%)" in said  # Wilson's lower end is n / (n + 1.96²)


def test_a_resumed_run_is_exact_and_computes_only_the_reference_that_it_lacks(dpo, monkeypatch):
    settings = ["lr_scheduler.name=constant", "batch_size=3"]
    unbroken = dpo("unbroken", *settings, "max_steps=5")
    dpo("out", *settings, "max_steps=1")
    dpo("out", *settings, "max_steps=3", RESUME)
    monkeypatch.delattr(Dpo, "_computed")
    assert same_weights(dpo("out", *settings, "max_steps=5", RESUME), unbroken)
