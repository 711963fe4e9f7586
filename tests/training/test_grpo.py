import json
import re

import numpy as np
import pytest
import torch

from lowprec import ConfigError, RunError
from lowprec.training.objectives.rollouts import Sampler
from lowprec.training.updater import Updater
from tests.training.outputs import metrics, report, same_weights
from tests.training.test_objectives import RESUME, gradient_norm, in_float64

REWARDS = """
def letters(completion, record):
    return record["Weight"] * sum(map(str.isalpha, completion))

def nothing(completion, record):
    return 1

def raises(completion, record):
    return record["absent"]

def takes(completion, record):
    return record.pop("Weight")

def exits(completion, record):
    raise SystemExit(0)

def reward(completion, record):
    return 100

def as_in_trl(prompts, completions, completion_ids, Weight, trainer_state, **columns):
    assert len(prompts) == len(completion_ids) == 8 and trainer_state.global_step < trainer_state.max_steps == 2
    return [sum(map(str.isalpha, text)) if weight else None for text, weight in zip(completions, Weight)]

def wants_a_solution(completions, solution, **columns):
    return [1] * len(completions)

def one_argument(completion):
    return 1

def nan(completion, record):
    return float("nan")
"""


def write_task(folder, reward="letters"):
    """The settings of a run on four prompts. Every answer to the second has the same reward."""
    (folder / "rewards.py").write_text(REWARDS)
    rows = ({"prompt": f"say {n}", "Weight": n != 1} for n in range(4))
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sizes = ["grpo.group_size=4", "grpo.generation.max_new_tokens=6", "batch_size=2", "lr_scheduler.name=constant"]
    return [f"dataset.source={folder / 'prompts.jsonl'}", f"grpo.reward={folder / 'rewards.py'}:{reward}", *sizes]


@pytest.fixture
def grpo(finetune, tmp_path):
    return lambda name, *settings, reward="letters": finetune(name, *write_task(tmp_path, reward), *settings)


@pytest.fixture
def rollouts(monkeypatch):
    """Those of each step."""
    steps, sample = [], Sampler.sample
    monkeypatch.setattr(Sampler, "sample", lambda *given: steps.append(sample(*given)) or steps[-1])
    return steps


@pytest.fixture(params=[0.0, 0.3])
def second_step(grpo, rollouts, request):
    """The model after one step, beta, and the next step's answers, loss and gradient norm."""
    settings = ["dtype=fp32", "shuffle=false", "batch_size=4", "grpo.generation.temperature=0.7"]
    once, twice = (grpo(str(n), *settings, f"grpo.beta={request.param}", f"max_steps={n}") for n in (1, 2))
    return once, request.param, rollouts[-1], [metrics(twice, key)[1] for key in ("loss", "grad_norm")]


@pytest.mark.sweep
def test_a_step_equals_float64(second_step, models):
    folder, beta, answers, ours = second_step
    model, reference = in_float64(folder), in_float64(models("llama"))

    def log_probs(of, answer):
        logits = of(torch.tensor([answer.prompt + answer.tokens])).logits[0, len(answer.prompt) - 1 : -1] / 0.7
        return logits.log_softmax(-1)[range(len(answer.tokens)), answer.tokens]

    rewards = torch.tensor([each.reward for each in answers], dtype=torch.float64).view(4, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    terms = []
    for answer, advantage in zip(answers, advantages.flatten(), strict=True):
        now = log_probs(model, answer)
        ratio, distance = (now - now.detach()).exp(), log_probs(reference, answer).detach() - now
        terms.append(ratio * (beta * (distance.exp() - distance - 1) - advantage))
    loss = torch.cat(terms).mean()
    assert ours == pytest.approx([loss.item(), gradient_norm(model, loss)], rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_a_step_equals_trls(second_step, models, tmp_path, monkeypatch):
    import transformers
    import trl
    from datasets import Dataset

    folder, beta, answers, ours = second_step
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    sizes = {"num_generations": 4, "per_device_train_batch_size": 16, "gradient_checkpointing": False}
    config = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[], beta=beta, temperature=0.7, **sizes)
    sampled = {
        "prompt_ids": [a.prompt for a in answers],
        "completion_ids": [a.tokens for a in answers],
        "logprobs": None,
    }
    prompts = [{"prompt": "given as tokens"}] * 16
    trainer = trl.GRPOTrainer(
        model,
        lambda **_: [each.reward for each in answers],
        config,
        Dataset.from_list(prompts),
        processing_class=tokenizer,
        rollout_func=lambda *_: dict(sampled),
    )
    if beta:
        trainer.ref_model.load_state_dict(in_float64(models("llama")).state_dict())
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(model.train(), trainer._generate_and_score_completions(prompts))
    assert ours == pytest.approx([loss.item(), gradient_norm(model, loss)], rel=1e-3, abs=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["dtype=fp16", "lora.rank=8", "lora.base_format=q4_0"])
def test_the_reward_rises_and_the_decoder_keeps_up_with_the_weights(grpo, kind, tmp_path):
    # A validation samples one answer to each prompt, so four would show mostly luck.
    (tmp_path / "val.jsonl").write_text('{"prompt": "say 0", "Weight": 1}\n' * 256)
    held_out = [f"dataset_val.source={tmp_path / 'val.jsonl'}", "keep_best=true", "run_val_every_n_steps=12"]
    folder = grpo("out", kind, "max_steps=12", "optimizer.lr=1e-2", "grpo.generation.max_new_tokens=4", *held_out)
    before, after = metrics(folder, "val_reward")
    assert after > before and report(folder)["best_step"] == 12
    assert max(metrics(folder, "decoder_gap")) < 0.05
    assert "Answers over time" in (folder / "report.html").read_text()


def test_an_answer_ends_in_a_stop_token_only_if_it_stopped(grpo, rollouts):
    folder = grpo("out", "max_steps=1", "grpo.generation.max_new_tokens=200", "grpo.generation.temperature=5")
    stops = np.ravel(json.loads((folder / "generation_config.json").read_text())["eos_token_id"])
    ends = {(each.answer.cut_short, each.tokens[-1] in stops, len(each.tokens) == 200) for each in rollouts[0]}
    assert ends == {(True, False, True), (False, True, False)}


def test_equal_rewards_cost_no_backward_pass(grpo, rollouts, monkeypatch, capsys):
    [tokens] = metrics(grpo("half", "max_steps=1", "shuffle=false"), "tokens")
    assert tokens == sum(len(each.prompt + each.tokens) for each in rollouts[0][:4])
    assert "No signal" not in capsys.readouterr().err
    monkeypatch.delattr(Updater, "backward")
    grpo("none", "max_steps=3", reward="nothing")
    printed = capsys.readouterr()
    assert "No signal in 3 step" in printed.err and "steps that changed no weight" in printed.out
    assert metrics(grpo("none", "max_steps=4", RESUME, reward="nothing"), "reward_std") == [0] * 4


def test_a_resumed_run_is_exact(grpo):
    unbroken = grpo("unbroken", "max_steps=4")
    grpo("out", "max_steps=1")
    assert same_weights(resumed := grpo("out", "max_steps=4", RESUME), unbroken)
    assert metrics(resumed, "reward") == metrics(unbroken, "reward")


@pytest.mark.parametrize("reward", ["raises", "nan", "exits"])
def test_a_failing_reward_names_the_row_and_the_answer(grpo, reward):
    with pytest.raises(RunError, match=r"prompts.jsonl, line \d.*The answer was"):
        grpo("out", reward=reward)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("grpo.reward=number", "has no answer"),
        ("grpo.generation.temperature=0", "all the same"),
        ("grpo.group_size=1", "from 2"),
        ("dpo.beta=0.1", "each an objective"),
    ],
)
def test_what_cannot_work_is_refused(grpo, setting, message):
    with pytest.raises(ConfigError, match=message):
        grpo("out", setting)


@pytest.mark.parametrize("on_input", ["false", "true"])
def test_earlier_turns_count_as_prompt_and_the_reference_answer_does_not(grpo, on_input, rollouts, tmp_path, capsys):
    turns = [("user", "say 1"), ("assistant", "one " * 9), ("user", "say 2"), ("assistant", "two " * 5)]
    row = {"messages": [{"role": role, "content": content.strip()} for role, content in turns], "Weight": 1}
    (file := tmp_path / "turns.jsonl").write_text(json.dumps(row))
    grpo("out", f"dataset.source={file}", f"dataset.train_on_input={on_input}", "max_steps=1", "batch_size=1")
    said = capsys.readouterr().err
    counted = int(re.search(r"1 prompts, (\d+) tokens", said)[1])
    assert counted == pytest.approx(len(rollouts[0][0].prompt), abs=1)  # the template's last line break
    assert ("train_on_input is not used" in said) == (on_input == "true")


def test_each_answer_gets_a_record_of_its_own(grpo):
    assert metrics(grpo("out", "max_steps=1", reward="takes"), "reward_std") == [0]


def test_a_metric_needs_answers_and_a_reward_two_arguments(grpo):
    with pytest.raises(ConfigError, match="has no answer for f1"):
        grpo("out", "metric=f1", "val_fraction=0.5")
    with pytest.raises(ConfigError, match=r"one_argument\(completion, record\)"):
        grpo("out", reward="one_argument")
    with pytest.raises(ConfigError, match="takes solution, which is no column"):
        grpo("out", reward="wants_a_solution")


def test_a_reward_in_trls_form_trains_as_ours_does(grpo):
    ours, theirs = grpo("ours"), grpo("theirs", reward="as_in_trl")
    assert metrics(ours, "reward") == metrics(theirs, "reward") and min(metrics(ours, "reward")) > 0
    assert same_weights(ours, theirs)


def test_a_metric_named_reward_leaves_the_reward_on_record(grpo, tmp_path, capsys):
    folder = grpo(
        "out", "max_steps=1", "val_fraction=0.5", f"metric={tmp_path / 'rewards.py'}:reward", reward="nothing"
    )
    assert metrics(folder, "val_reward") == [100] * 2 and metrics(folder, "val_objective_reward") == [1] * 2
    assert ", reward 1.000" in capsys.readouterr().err


def test_a_mended_reward_resumes_unless_the_best_is_kept(finetune, tmp_path, capsys):
    settings = [*write_task(tmp_path), "val_fraction=0.5", "max_steps=1"]
    finetune("last", *settings), finetune("best", *settings, "keep_best=true")
    (tmp_path / "rewards.py").write_text(REWARDS.replace("* sum", "/ 100 * sum"))
    finetune("last", *settings, "max_steps=2", RESUME)
    assert "A reward's file has changed" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="A reward's file has changed"):
        finetune("best", *settings, "keep_best=true", "max_steps=2", RESUME)
