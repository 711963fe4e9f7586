import json
import shlex
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from lowprec.config import RecipeConfig, open_output
from lowprec.config.common import command_line
from lowprec.config.output import check_output
from lowprec.config.parse import parse_config
from lowprec.config.yaml_text import read_yaml
from lowprec.errors import ConfigError


@dataclass
class Config(RecipeConfig):
    resume_from_checkpoint: bool | str = False


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def finish(cfg, *files, **options) -> Path:
    with open_output(cfg, "finetune", **options) as output:
        for name in files:
            (output.path / name).parent.mkdir(parents=True, exist_ok=True)
            (output.path / name).write_text("x")
        output.write_report({"loss": 1.5, "worst": float("inf")})
    return output.path


def contents(folder: str) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_runs_get_fresh_folders_and_a_config_that_repeats_them():
    assert [finish(Config(seed=3)), finish(Config())] == [Path("runs/finetune-1"), Path("runs/finetune-2")]
    assert json.loads(Path("runs/finetune-1/report.json").read_text()) == {"loss": 1.5, "worst": None}
    saved = read_yaml(finish(Config(seed=3, output_dir="out", overwrite=True)) / "recipe.yaml")
    assert parse_config(Config, saved) == Config(recipe="finetune", seed=3)


def test_an_optional_output_writes_nothing():
    assert finish(Config(), optional=True) is None
    assert contents(".") == {}


def test_results_are_kept_until_overwrite_which_removes_only_what_a_run_writes():
    cfg = Config(output_dir="out")
    finish(cfg, "model-00001-of-00002.safetensors", "checkpoints/step-1/a", "notes.txt", "mine/data.json")
    before = contents("out")
    for attempt in (check_output, finish):
        with pytest.raises(ConfigError, match="already holds results.*resume_from_checkpoint=true.*overwrite=true"):
            attempt(cfg)
    assert contents("out") == before
    finish(replace(cfg, overwrite=True))
    assert contents("out").keys() == {"recipe.yaml", "report.json", "notes.txt", "mine/data.json"}


def test_a_users_own_recipe_yaml_is_not_replaced():
    Path("recipe.yaml").write_text("seed: 1")
    with pytest.raises(ConfigError, match="recipe.yaml"):
        finish(Config(output_dir="."))


def test_resuming_continues_only_that_run():
    cfg = Config(output_dir="out", resume_from_checkpoint=True)
    finish(cfg, "checkpoints/step-1/a", resume=True)
    finish(replace(cfg, overwrite=True), resume=True)
    assert "checkpoints/step-1/a" in contents("out")
    with pytest.raises(ConfigError, match="already holds results"):
        check_output(replace(cfg, resume_from_checkpoint="other/checkpoints/step-1"), resume=True)
    finish(Config(output_dir="quantized"), "model.gguf")
    with pytest.raises(ConfigError, match="already holds results"):
        check_output(replace(cfg, output_dir="quantized"), resume=True)


@pytest.mark.parametrize("model", ["out", "link", "out/model.gguf", "out/checkpoints/step-1", "lora"])
def test_the_input_model_is_never_overwritten(model):
    finish(Config(output_dir="out"), "model.gguf", "checkpoints/step-1/a")
    Path("link").symlink_to("out")
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text('{"base_model_name_or_path": "out"}')
    with pytest.raises(ConfigError, match="this run's input"):
        finish(Config(model=model, output_dir="out/", overwrite=True))


@pytest.mark.parametrize("touched", [[], ["metrics.jsonl"]])
def test_an_early_failure_does_not_block_a_retry(touched):
    with pytest.raises(KeyError), open_output(Config(output_dir="out"), "finetune") as output:
        for name in touched:
            (output.path / name).touch()
        raise KeyError
    assert Path("out").exists() == bool(touched)
    assert finish(Config(output_dir="out")) == Path("out")


def test_a_file_in_the_way_is_refused():
    Path("file").touch()
    with pytest.raises(ConfigError, match="is a file"):
        check_output(Config(output_dir="file/out"))


def test_a_live_run_holds_its_folder_and_a_dead_one_does_not():
    script = (
        "from lowprec.config import *\n"
        "with open_output(RecipeConfig(output_dir='out'), 'finetune'): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        for attempt in (check_output, finish):
            with pytest.raises(ConfigError, match="Another run"):
                attempt(Config(output_dir="out", overwrite=True))
        other.kill()
    assert finish(Config(output_dir="out")) == Path("out")


@pytest.mark.parametrize("token", ["hf_" + "a1B" * 12, "not-the-usual-shape"])
def test_no_hub_token_is_saved(monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    cfg = parse_config(Config, {}, ["model=https://user:${oc.env:HF_TOKEN}@example.invalid/m", "output_dir=out"])
    with open_output(cfg, "finetune") as output:
        output.write_report({"model": cfg.model})
    assert token in cfg.model
    assert token not in str(contents("out")) + str(output.config)


def test_a_printed_command_survives_the_shell():
    words = ["generate", "model=my runs/a", "prompt=it's $(x); `y`", "~lora", "k=~"]
    assert shlex.split(command_line(*words)) == ["tune", "run", *words]


@pytest.mark.parametrize("resume", [True, "other/checkpoints/step-1"])
def test_a_resumed_runs_config_repeats_it_from_the_start(resume):
    saved = finish(Config(output_dir="out", resume_from_checkpoint=resume), resume=True) / "recipe.yaml"
    assert parse_config(Config, read_yaml(saved)) == Config(recipe="finetune")


def test_leftovers_in_checkpoints_do_not_let_a_resume_replace_a_finished_run():
    finish(Config(output_dir="out"), "model.safetensors", "checkpoints/.DS_Store")
    with pytest.raises(ConfigError, match="already holds results"):
        check_output(Config(output_dir="out", resume_from_checkpoint=True), resume=True)


def test_overwrite_leaves_another_programs_checkpoints_and_logs():
    theirs = {"checkpoints/best.pt", "wandb/run-1/log", "tensorboard/events"}
    for path in (Path("project", name) for name in theirs):
        path.parent.mkdir(parents=True)
        path.write_text("x")
    finish(Config(output_dir="project", overwrite=True))
    assert contents("project").keys() == {*theirs, "recipe.yaml", "report.json"}


def test_the_prompts_of_a_run_are_never_overwritten():
    @dataclass
    class Asking(RecipeConfig):
        prompts_file: str = "out/predictions.jsonl"

    finish(Config(output_dir="out"), "predictions.jsonl")
    with pytest.raises(ConfigError, match=r"this run's input \(prompts_file\)"):
        finish(Asking(output_dir="out", overwrite=True))
