"""The package as users install it, run from outside the checkout."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import lowprec

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
THREE_RECIPES = """
import sys, torch, lowprec
from lowprec.cli import main
assert lowprec.__file__.startswith(sys.argv[1]), lowprec.__file__
lowprec.testing.tiny_model("model")
for words in ("finetune model=model max_steps=2", "quantize model=runs/finetune-1",
              "generate model=runs/quantize-1 max_new_tokens=4"):
    assert main(["run", *words.split(), "device=cpu", "dtype=bf16"]) == 0
assert sys.modules["lowprec.recipes.finetune"].__file__.startswith(sys.argv[1])
"""


def run(*command, folder, **variables):
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stderr


def install_and_run(source, folder, **variables):
    """What the recipes print on stderr."""
    site = folder / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        "--target",
        site,
        source,
        folder=folder,
        **variables,
    )
    assert (site / "bin/tune").exists()
    return run(sys.executable, "-c", THREE_RECIPES, site, folder=folder, PYTHONPATH=str(site), LOWPREC_ISA="")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of this working tree's files."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path_factory.mktemp("checkout")
    names = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in (name for name in names.splitlines() if (ROOT / name).exists()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    for words in ("init", "add -A", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
        run("git", *words.split(), folder=folder)
    return folder


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler")
def test_from_a_wheel_built_from_the_sdist(checkout, tmp_path):
    # The packaging is on test here, not the speed, so one kernel set is built, and hardly optimized.
    (quick := tmp_path / "quick.sh").write_text('case "$*" in *-DLOWPREC_AVX*) exit 1;; esac; exec c++ "$@" -Og')
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", folder=checkout, CXX=f"sh {quick}")
    (wheel,) = tmp_path.glob("dist/*-py3-none-*.whl")
    said = install_and_run(wheel, tmp_path)
    assert "kernels: " in said and "kernels: reference" not in said


@pytest.mark.parametrize("origin", ["sdist", "git"])
def test_from_source_with_no_compiler(checkout, tmp_path, origin):
    source = f"git+{checkout.as_uri()}"
    if origin == "sdist":
        run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path / "dist", folder=checkout)
        (source,) = tmp_path.glob("dist/*.tar.gz")
    said = install_and_run(source, tmp_path, CXX="no-such-compiler")
    assert "kernels: reference" in said and "install a C++ compiler" in said


def test_the_drop_in_example_learns(tmp_path):
    losses = runpy.run_path(ROOT / "examples/own_loop.py")["main"](lowprec.testing.tiny_model(tmp_path))
    assert losses[-1] < losses[1] and losses[-2] < losses[0]


def test_the_example_of_trls_trainers_learns(tmp_path):
    losses = runpy.run_path(str(ROOT / "examples/trl_trainers.py"))["main"](str(lowprec.testing.tiny_model(tmp_path)))
    assert losses[-1] < losses[0]


def test_the_drop_ins_work_in_transformers_trainer(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(lowprec.testing.tiny_model(tmp_path / "model"))
    optimizer = lowprec.optim.AdamW(lowprec.accelerate(model, "bf16").parameters(), 3e-3)
    rows = [{"input_ids": list(range(n, n + 20)), "labels": list(range(n, n + 20))} for n in range(8)]
    settings = transformers.TrainingArguments(
        str(tmp_path / "out"), max_steps=8, logging_steps=1, use_cpu=True, report_to=[]
    )
    trainer = transformers.Trainer(model=model, args=settings, train_dataset=rows, optimizers=(optimizer, None))
    trainer.train()
    assert trainer.state.log_history[7]["loss"] < trainer.state.log_history[0]["loss"] - 0.5
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/checkpoint-8")
    assert saved.lm_head.weight.equal(model.lm_head.weight)
