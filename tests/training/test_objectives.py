"""The loop gives an objective what `Objective` promises."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lowprec import ConfigError
from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.distributed.world import World
from lowprec.models import open_model
from lowprec.recipes import finetune as recipe
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.causal_lm import CausalLM
from lowprec.training import Objective, Selection, train
from lowprec.training.objectives.distillation import Distillation
from lowprec.training.passes import Groups
from lowprec.training.plan import Plan
from lowprec.training.settings import TrainingConfig
from tests import llama_cpp, tiny_models
from tests.training.outputs import metrics, same_weights

ONE_STEP = ["dtype=fp32", "max_steps=1", "shuffle=false", "max_tokens_per_pass=150"]
RESUME = "resume_from_checkpoint=true"


@pytest.fixture
def with_objective(finetune, monkeypatch):
    """Run the built-in recipe as a copy would that gives `train` an objective."""

    def run(objective, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(recipe, "train", lambda *given: train(*given, objective=objective))
            return finetune(*arguments, **options)

    return run


def in_float64(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, attn_implementation="eager")


def first_examples(data, folder, count):
    return load_examples(DatasetConfig(str(data), max_examples=count), open_model(folder).tokenizer, None)


def trained_logits(model, example):
    return model(example.input_ids[None]).logits[0, :-1][example.labels[1:] >= 0]


def log_prob(model, example):
    targets = example.labels[example.labels >= 0]
    return -torch.nn.functional.cross_entropy(trained_logits(model, example), targets, reduction="sum")


def gradient_norm(model, loss):
    loss.backward()
    return float(torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]))


@dataclasses.dataclass
class Ranking(Objective):
    """Prefers the first example of each pair."""

    beta: float = 0.01
    kept_together = 2
    dropout = False

    def weight(self, examples, indices):
        return len(indices) // 2

    def loss(self, predictions):
        first, second = predictions.by_example(predictions.log_probs()).view(-1, 2).T
        return {
            "loss": -torch.nn.functional.logsigmoid(self.beta * (first - second)).sum(),
            "gap": (first - second).sum(),
        }


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["gemma2", "gpt2"], ids=["capped", "dropout"])
@pytest.mark.parametrize("lean", [False, True])
def test_a_loss_on_pairs_equals_float64(with_objective, models, data, arch, lean):
    settings = [*ONE_STEP, "batch_size=3", "dataset.max_examples=6", f"enable_activation_checkpointing={lean}"]
    folder = with_objective(Ranking(), "out", *settings, arch=arch)
    model = in_float64(models(arch))
    first, second = torch.stack([log_prob(model, e) for e in first_examples(data, models(arch), 6)]).view(-1, 2).T
    loss = -torch.nn.functional.logsigmoid(0.01 * (first - second)).mean()
    assert metrics(folder, "loss") == pytest.approx([loss.item()], rel=1e-4)
    assert metrics(folder, "gap") == pytest.approx([(first - second).mean().item()], rel=1e-4)
    assert metrics(folder, "grad_norm") == pytest.approx([gradient_norm(model, loss)], rel=1e-4)


def test_without_dropout_activations_are_still_recomputed(models, data):
    model = Blueprint(open_model(models("gpt2"))).build(torch.device("cpu"), torch.float32)
    model.recompute_activations()
    model.train_without_dropout()
    calls = []
    model.model.transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(1))
    model.predict(model.pack(first_examples(data, models("gpt2"), 1), [0])).log_probs().sum().backward()
    assert len(calls) == 2


@given(st.lists(st.integers(1, 90), min_size=6, max_size=30), st.integers(1, 3), st.integers(1, 3), st.integers(1, 200))
def test_a_group_is_drawn_whole_and_stays_in_one_pass(lengths, size, ranks, budget):
    count = len(lengths) // size * size
    examples = dataclasses.make_dataclass("Lengths", ["lengths"])(np.array(lengths[:count]))
    plan, seen = Plan(TrainingConfig(), count, 4 * size, size), []
    for step in range(1, plan.steps + 1):
        groups = Groups(Selection(examples, plan.indices(step)), size)
        by_rank = [groups.training_passes(budget, World(rank, ranks)) for rank in range(ranks)]
        assert len(set(map(len, by_rank))) == 1
        seen += [np.reshape(indices, (-1, size)) for passes in by_rank for indices, counts in passes if counts]
    assert sorted(np.concatenate(seen).tolist()) == np.arange(count).reshape(-1, size).tolist()


class Remembering(Objective):
    """Trains on half of what is drawn, scaled by a number that only the untrained model knows."""

    def __init__(self, power=1):
        self.power = power

    def start(self, model, setup, saved):
        self.scale = saved.get("scale", model.model.model.norm.weight.detach().float().mean())

    def state(self):
        return {"scale": self.scale}

    def select(self, model, examples, indices):
        return Selection(examples, indices[::2], {"drawn": len(indices)})

    def loss(self, predictions):
        return -predictions.log_probs().sum() * self.scale**self.power


def test_an_objective_selects_its_examples_and_resumes_with_its_state(with_objective, models, data):
    settings = ["dtype=fp32", "shuffle=false", "lr_scheduler.name=constant", "save_every_n_steps=1"]
    unbroken = with_objective(Remembering(), "unbroken", *settings)
    with_objective(Remembering(), "out", *settings, "max_steps=1")
    assert same_weights(with_objective(Remembering(), "out", *settings, RESUME), unbroken)
    assert metrics(unbroken, "drawn") == [4, 4, 3]
    assert metrics(unbroken, "tokens")[0] == first_examples(data, models("llama"), 4).lengths[::2].sum()


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (Remembering(1), Remembering(2), "objective.power was 1 and is now 2"),
        (Remembering(), None, "objective was Remembering"),
        (None, Remembering(), "is now Remembering"),
    ],
)
def test_another_objective_is_refused_and_the_folder_left_as_it_was(with_objective, first, second, message):
    folder = with_objective(first, "out", "max_steps=1")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(ConfigError, match=message):
        with_objective(second, "out", "max_steps=2", RESUME)
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda values: values, "must return a sum"),
        (lambda values: {"total": values.sum()}, "must return a sum"),
        (lambda values: {"loss": values.sum(), "tokens": values.sum()}, "logs itself"),
    ],
)
def test_a_loss_of_the_wrong_form_is_refused(with_objective, loss, message):
    class Wrong(Objective):
        def loss(self, predictions):
            return loss(predictions.log_probs())

    with pytest.raises(ConfigError, match=f"Wrong.loss .*{message}"):
        with_objective(Wrong(), "out")


def test_an_odd_example_out_is_refused(with_objective):
    with pytest.raises(ConfigError, match="groups of 2, and there are 11"):
        with_objective(Ranking(), "out")


@pytest.mark.parametrize("stock_head", [False, True])
def test_distillation_equals_float64(finetune, models, data, tmp_path, monkeypatch, stock_head):
    if stock_head:
        monkeypatch.setattr(CausalLM, "_find_shaping", lambda _: None)
    teacher = tiny_models.build("gemma2", tmp_path / "teacher", hidden_size=96)
    settings = [f"distillation.teacher={teacher}", "distillation.ratio=0.75", "distillation.temperature=2"]
    folder = finetune("out", *ONE_STEP, *settings, arch="gemma2")
    model, wanted, examples = in_float64(models("gemma2")), in_float64(teacher), first_examples(data, teacher, 4)
    ours, theirs = (torch.cat([trained_logits(m, e) / 2 for e in examples]).log_softmax(-1) for m in (model, wanted))
    divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean()
    loss = 0.75 * 4 * divergence - 0.25 * sum(log_prob(model, e) for e in examples) / len(ours)
    assert metrics(folder, "kl") == pytest.approx([divergence.item()], rel=1e-4)
    assert metrics(folder, "loss") == pytest.approx([loss.item()], rel=1e-4)
    assert metrics(folder, "grad_norm") == pytest.approx([gradient_norm(model, loss)], rel=1e-4)


@pytest.mark.parametrize("sizes", [(448, 480), (480, 448)])
def test_spare_logits_of_either_model_are_left_out_of_the_teachers_prediction(finetune, data, tmp_path, sizes):
    folders = [tiny_models.build("llama", tmp_path / str(size), vocab_size=size) for size in sizes]
    folder = finetune("out", *ONE_STEP, f"model={folders[0]}", f"distillation.teacher={folders[1]}")
    examples = first_examples(data, folders[0], 4)
    ours, theirs = (torch.cat([trained_logits(in_float64(each), e) for e in examples]) for each in folders)
    ours, theirs = ours.log_softmax(-1)[:, :448], theirs[:, :448].log_softmax(-1)
    assert metrics(folder, "kl") == pytest.approx([(theirs.exp() * (theirs - ours)).sum(-1).mean().item()], rel=1e-4)


def test_a_teacher_may_move_but_not_change(finetune, models, tmp_path):
    finetune("out", "max_steps=1", f"distillation.teacher={models('llama')}")
    moved = shutil.copytree(models("llama"), tmp_path / "moved")
    assert len(metrics(finetune("out", "max_steps=2", f"distillation.teacher={moved}", RESUME), "kl")) == 2
    other = tiny_models.build("llama", tmp_path / "other", hidden_size=96)
    with pytest.raises(ConfigError, match="distillation.teacher was"):
        finetune("out", "max_steps=3", f"distillation.teacher={other}", RESUME)
    with pytest.raises(ConfigError, match="another vocabulary"):
        finetune("new", f"distillation.teacher={models('gemma2')}")


def test_a_gguf_teacher_is_held_as_blocks(finetune, models, tmp_path, monkeypatch):
    teacher, held, finish = llama_cpp.export(models("llama"), tmp_path / "t.gguf", "q8_0"), [], Distillation.finish
    monkeypatch.setattr(Distillation, "finish", lambda self: held.extend(self._teacher.parameters()) or finish(self))
    [divergence] = metrics(finetune("out", *ONE_STEP, f"distillation.teacher={teacher}"), "kl")
    assert 0 < divergence < 0.01 and {each.dtype for each in held if each.ndim == 2} == {torch.uint8}
