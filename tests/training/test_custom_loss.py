"""examples/custom_loss.py keeps all that the built-in recipe does."""

import ast
from pathlib import Path

import pytest
import torch

import lowprec
from lowprec import ConfigError
from tests.distributed.conftest import ranks  # noqa: F401
from tests.training.outputs import metrics, same_weights
from tests.training.test_objectives import first_examples, gradient_norm, in_float64, trained_logits

ROOT = Path(__file__).parents[2]
RECIPE = ROOT / "examples" / "custom_loss.py"
RESUME = "resume_from_checkpoint=true"


@pytest.fixture
def settings(models, data, tmp_path):
    common = [f"model={models('llama')}", f"dataset.source={data}", "device=cpu", "optimizer.lr=3e-3"]
    return lambda name, *more: [*common, f"output_dir={tmp_path / name}", *more]


def test_it_imports_only_documented_names():
    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    for node in ast.walk(ast.parse(RECIPE.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lowprec"):
            assert all(f"`{each.name}`" in manual and f"`{node.module}" in manual for each in node.names)


def test_its_loss_and_gradient_equal_float64(settings, models, data, tmp_path):
    one_step = ["dtype=fp32", "max_steps=1", "shuffle=false", "max_tokens_per_pass=100"]
    lowprec.run(RECIPE, "full", settings("out", *one_step, "focal.gamma=30"))
    model, examples = in_float64(models("llama")), first_examples(data, models("llama"), 4)
    logits = torch.cat([trained_logits(model, example) for example in examples])
    targets = torch.cat([example.labels[example.labels >= 0] for example in examples])
    entropies = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    loss = ((1 - (-entropies).exp()) ** 30 * entropies).mean()
    assert (
        metrics(tmp_path / "out", "loss") == pytest.approx([loss.item()], rel=1e-4) and loss < 0.97 * entropies.mean()
    )
    assert metrics(tmp_path / "out", "cross_entropy") == pytest.approx([entropies.mean().item()], rel=1e-4)
    assert metrics(tmp_path / "out", "grad_norm") == pytest.approx([gradient_norm(model, loss)], rel=1e-4)


def test_it_resumes_with_lora_and_catches_a_changed_key(settings, tmp_path):
    common, out = ["lr_scheduler.name=constant", "save_every_n_steps=1", "val_fraction=0.1"], tmp_path / "out"
    lowprec.run(RECIPE, "lora", settings("unbroken", *common))
    lowprec.run(RECIPE, "lora", settings("out", *common, "max_steps=1"))

    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    with pytest.raises(ConfigError, match="focal.gamma was 2.0 and is now 1.0"):
        lowprec.run(RECIPE, "lora", settings("out", *common, RESUME, "focal.gamma=1"))
    with pytest.raises(ConfigError, match="focal was on"):
        lowprec.run("finetune", "lora", settings("out", *common, RESUME))
    assert before == {path: path.stat().st_mtime_ns for path in out.rglob("*")}

    lowprec.run(RECIPE, "lora", settings("out", *common, RESUME))
    assert same_weights(out, tmp_path / "unbroken")
    assert "val_cross_entropy" in (out / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_follow_one_process(settings, ranks, tmp_path, strategy):  # noqa: F811
    common = ["dtype=fp32", "focal.gamma=30", "val_fraction=0.2", f"distributed.strategy={strategy}"]
    lowprec.run(RECIPE, "lora", settings("one", *common, "batch_size=4"))
    ranks(2)(lowprec.run, RECIPE, "lora", settings("two", *common, "batch_size=2"))
    for key in ("loss", "cross_entropy", "grad_norm", "val_loss", "val_cross_entropy"):
        assert metrics(tmp_path / "two", key) == pytest.approx(metrics(tmp_path / "one", key), rel=1e-4)
