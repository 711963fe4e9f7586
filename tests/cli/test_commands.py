import errno
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lowprec
from lowprec.cli import launch, main
from lowprec.cli.catalog import CONFIGS, RECIPES
from lowprec.cli.keys import BUILT_IN_KEYS, built_in_table
from lowprec.cli.runner import load_recipe, prepare
from lowprec.config.schema import Key, find_key, paths
from lowprec.testing import tiny_model

ROOT = Path(__file__).parents[2]
RECIPE = """
from __future__ import annotations
import os
from dataclasses import dataclass
from lowprec import ConfigError, RunError
from lowprec.config import RecipeConfig

@dataclass
class Config(RecipeConfig):
    size: int = 1
    fail: str = ""

def check(cfg):
    if cfg.size < 0:
        raise ConfigError("size is negative.")
    return {"peak_memory_bytes": 2_500_000_000, "examples": cfg.size}

def main(cfg):
    check(cfg)
    failures = {"run": RunError("NaN at step 3."), "disk": OSError(28, "No space left"), "stop": KeyboardInterrupt()}
    if cfg.fail:
        raise failures[cfg.fail]
    os.write(1, f"rank {os.environ.get('RANK')} size {cfg.size}\\n".encode())
    return {"size": cfg.size}
"""


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(RECIPE)
    Path("mine.yaml").write_text("recipe: mine.py\nsize: 2\n")


@pytest.fixture
def tune(capfd):
    def tune(*words: str) -> tuple[int, str, str]:
        return main(words), *capfd.readouterr()

    return tune


def test_help_ls_and_cat_do_not_import_torch():
    script = (
        "import sys; from lowprec.cli import main\n"
        "assert [main(c.split()) for c in ('--help', 'run --help', 'ls', 'cat lora')] == [0] * 4\n"
        "assert 'torch' not in sys.modules"
    )
    shown = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert all(name in shown for name in (*CONFIGS, "doctor")) and (ROOT / "configs/lora.yaml").read_text() in shown


def listed_keys(capsys, *words):
    assert main(["run", *words]) == 0
    lines = capsys.readouterr().out.partition("\nkeys of ")[2].splitlines()[1:]
    return dict(line.split()[0].split("=", 1) for line in lines)


@pytest.mark.parametrize("config", CONFIGS)
def test_help_lists_each_key_of_a_recipe_with_its_value(config, capsys):
    job = prepare(CONFIGS[config], config, ["for_encoder=null"] if config == "task" else [])
    listed = listed_keys(capsys, CONFIGS[config], "--config", config, "--help")
    values = {path for path in paths(type(job.cfg)) if not find_key(Key(type(job.cfg)), path).section}
    assert values - listed.keys() == {"recipe"} and listed["model"] in ("auto", job.cfg.model)
    if job.name == "finetune":
        assert float(listed["optimizer.lr"]) == job.cfg.optimizer.lr
        assert ("lora" in listed) == (job.cfg.lora is None)


def test_the_built_in_keys_are_current_and_each_has_a_meaning():
    table = built_in_table()
    assert BUILT_IN_KEYS.read_text().splitlines() == ["\t".join(row) for row in table], "Run `make keys`."
    for recipe, _, path, _, _ in table:
        assert find_key(Key(load_recipe(recipe)[1].Config), path).field.metadata.get("meaning"), path


def test_help_puts_the_common_keys_first_and_imports_no_torch():
    code = "import sys, lowprec.cli as cli; cli.main(['run', 'finetune', '-h']); assert 'torch' not in sys.modules"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.index("dataset.source=") < printed.index("optimizer.eps=")


def test_help_lists_the_keys_of_your_own_recipe(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "import dataclasses\n@dataclasses.dataclass\nclass Config:\n  size: int\n  rate: float = 0.5\nmain = print"
    )
    assert listed_keys(capsys, "-h", str(tmp_path / "mine.py")) == {"size": "", "rate": "0.5"}


@pytest.mark.parametrize("config", CONFIGS)
def test_each_builtin_config_parses_and_names_its_recipe(config):
    assert prepare(None, config, []).name == CONFIGS[config]


def test_overrides_go_before_or_after_the_config(tune):
    assert tune("run", "mine.py", "size=5", "--config", "mine.yaml", "seed=1") == (0, "rank None size 5\n", "")
    assert lowprec.run(Path("mine.py"), Path("mine.yaml")) == {"size": 2}
    assert lowprec.run("mine", "mine.yaml", ["~size"]) == {"size": 1}
    with pytest.raises(lowprec.ConfigError):
        lowprec.run("mine.py", overrides=["sise=1"])


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("run mine.py sise=1", 2, "Did you mean 'size'"),
        ("run mine.py --size 1", 2, "write key=value"),
        ("run finetun", 2, "Did you mean 'finetune'"),
        ("run lora", 2, "tune run finetune --config lora"),
        ("run mine.yaml", 2, "is a config"),
        ("run mine.py --config absent.yaml", 2, "No config 'absent.yaml'"),
        ("run generate --config quantization", 2, "tune run quantize"),
        ("run", 2, "RECIPE"),
        ("frobnicate", 2, "invalid choice"),
        ("cp lora mine.yaml", 2, "exists"),
        ("cp lora a/b.yaml", 2, "--make-parents"),
        ("validate mine.yaml size=-1", 2, "size is negative"),
        ("run --nproc_per_node 2 mine.py size=-1", 2, "size is negative"),
        ("run --nproc_per_node 0 mine.py", 2, "at least 1"),
        ("run --nproc_per_node 2", 2, "recipe is missing"),
        ("run mine.py fail=run", 1, "NaN at step 3"),
        ("run mine.py fail=disk", 1, "No space left. Free some disk space"),
        ("run mine.py fail=stop", 130, "Interrupted"),
    ],
)
def test_a_failure_is_one_line_and_an_exit_code(tune, command, code, message):
    status, out, err = tune(*command.split())
    assert (status, out, err.count("\n")) == (code, "", 1)
    assert message in err


def test_only_rank_zero_reports_a_mistake(tune, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert tune("run", "mine.py", "size=-1") == (2, "", "")


@pytest.mark.slow
def test_torchrun_options_start_every_rank():
    command = [sys.executable, "-m", "lowprec", "run", "--nproc_per_node", "2", "--local-addr=127.0.0.1", "mine.py"]
    shown = subprocess.run([*command, "size=4"], check=True, capture_output=True, text=True, timeout=120).stdout
    assert sorted(shown.splitlines()) == ["rank 0 size 4", "rank 1 size 4"]


def test_a_rendezvous_that_the_user_chose_is_kept():
    options = ["--nnodes", "2", "--master_port=1234"]
    assert launch.split_options([*options, "finetune", "--config", "x"]) == (options, ["finetune", "--config", "x"])


def test_validate_prints_the_facts(tune):
    status, out, _ = tune("validate", "mine.yaml", "size=7")
    assert (status, out.splitlines()[1:]) == (0, ["expected peak memory: 2.50 GB", "examples: 7"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return f"model={tiny_model(tmp_path_factory.mktemp('tiny'))}"


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_copied_recipe_takes_its_copied_config(tune, recipe):
    assert tune("cp", recipe, "copy")[0] == tune("cp", RECIPES[recipe][0], "copy")[0] == 0
    copied, builtin = prepare("copy.py", "copy.yaml", []), prepare(recipe, None, [])
    assert vars(copied.cfg).keys() == vars(builtin.cfg).keys()
    assert copied.cfg.recipe == str(Path("copy.py").resolve())


def test_an_edited_copy_runs(tune, model):
    tune("cp", "generate", "copy.py")
    with Path("copy.py").open("a") as file:
        file.write("\nstock = main\ndef main(cfg): return stock(cfg) | {'edited': True}\n")
    report = lowprec.run("copy.py", "generation", [model, "device=cpu", "max_new_tokens=2"])
    assert report["edited"] and "decode_tokens_per_second" in report


def test_the_documented_unit_test_passes(tune, tmp_path):
    tune("cp", "finetune", "my_recipe.py")
    namespace = {}
    exec(re.search(r"```python\n(import lowprec\n.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S)[1], namespace)
    namespace["test_my_recipe"](tmp_path)
    assert (tmp_path / "out" / "report.json").is_file()


def test_preview_marks_the_trained_tokens(tune, model):
    Path("a.csv").write_text("question,answer\nHi,Hello\x1b[2J\nBye,Later\n")
    status, out, _ = tune("preview", model, "dataset.source=a.csv")
    assert status == 0 and "⟦Hello\\x1b[2J" in out and "⟦Later" in out and "⟦Hi" not in out
    rows = [json.loads(line) for line in tune("preview", "--json", model, "dataset.source=a.csv")[1].splitlines()]
    assert len(rows) == 2
    for row in rows:
        assert row["labels"][0] == -100 < max(row["labels"])
        assert all(label in (-100, token) for token, label in zip(row["input_ids"], row["labels"], strict=True))


def test_doctor_lists_each_dtype_and_the_kernels(tune):
    status, out, _ = tune("doctor")
    assert status == 0 and "kernels" in out
    assert all(lowprec.dtype_support(dtype, "cpu").reason in out for dtype in ("bf16", "fp16", "fp32"))


def test_download_passes_its_options_and_never_shows_the_token(tune, monkeypatch):
    calls = []

    def snapshot(repo, **options):
        calls.append((repo, options))
        if repo == "a/offline":
            raise ConnectionError(f"could not send Bearer {options['token']}")
        if repo == "a/large":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return "there"

    monkeypatch.setattr("lowprec.cli.download.snapshot_download", snapshot)
    monkeypatch.setattr("lowprec.cli.download.list_repo_files", lambda repo, revision, token: ["model.safetensors"])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, name, **_: f"snapshots/abc/{name}")
    assert tune("download", "a/b", "--output-dir", "there", "--ignore-patterns", "*.a, *.b")[:2] == (0, "there\n")
    options = {"revision": "abc", "local_dir": Path("there"), "ignore_patterns": ["*.a", "*.b"], "token": None}
    assert calls == [("a/b", options)]
    status, _, err = tune("download", "a/offline", "--hf-token", "my-secret-token")
    assert status == 1 and "Bearer REDACTED" in err
    assert "Free some disk space" in tune("download", "a/large")[2]
    token = "hf_" + "x" * 34
    assert all(token not in tune("run", "mine.py", word)[2] for word in (token, f"size={token}", f"--hf-token={token}"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run generate output_dir=~no-such-user", "write ~/"),
        ("run generate prompts_file=~no-such-user.jsonl", "write ~/"),
        ("run generate model=~no-such-user", "write ~/"),
        ("run ~no-such-user.py", "write ~/"),
        ("cat ~no-such-user.yaml", "write ~/"),
        ("validate --config full", "Name the config without it"),
        ("run full_finetune_single_device --config llama3/8B_full", "not bundled"),
        ("run --nproc_per_node 2 quantize", "runs in one process"),
    ],
)
def test_a_slip_gets_its_remedy(tune, command, message):
    code, _, err = tune(*command.split())
    assert code == 2 and message in err


def test_running_out_of_memory_is_one_message_and_a_bug_keeps_its_traceback(tune):
    Path("greedy.py").write_text(RECIPE + "\ndef main(cfg):\n    import torch; torch.empty(cfg.size)")
    code, _, err = tune("run", "greedy.py", f"size={2**58}")
    assert code == 1 and err.startswith("tune: error: Out of memory.")
    with pytest.raises(RuntimeError, match="negative"):
        tune("run", "greedy.py", "size=-1")
