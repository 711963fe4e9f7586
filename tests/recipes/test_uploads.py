"""A model's folder, an adapter's or a GGUF holds no path of this machine and no row of the data."""

import json
import shutil
import subprocess

import pytest
import transformers

import lowprec
from lowprec.models import open_model
from lowprec.testing import tiny_model


def uploaded(folder):
    """The files that the folder's own .gitignore lets through, which is the one that the hub follows."""
    if not (folder / ".gitignore").exists():
        return [path for path in folder.rglob("*") if path.is_file()]
    repository = ["git", f"--git-dir={folder.parent / 'git'}"]
    subprocess.run([*repository, "init", "-q"], check=True)
    listing = [*repository, f"--work-tree={folder}", "ls-files", "--others", "--exclude-from=.gitignore"]
    return [folder / name for name in subprocess.check_output(listing, cwd=folder, text=True).splitlines()]


@pytest.mark.skipif(not shutil.which("git"), reason="git says what a .gitignore leaves out")
@pytest.mark.parametrize("more", [{}, {"lora.rank": 2, "metric": None}], ids=["scored", "lora"])
def test_no_path_and_no_row_is_uploaded(more, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [f"call zebra {n},020 7946 {n:04}" for n in range(20)]
    (tmp_path / "data.csv").write_text("\n".join(["question,answer", *rows]))
    settings = {"model": tiny_model(tmp_path / "base"), "dataset.source": tmp_path / "data.csv", "max_steps": 1}
    lowprec.run("finetune", "task", settings | {"output_dir": "run", "dataset.system": "Be brief."} | more)
    lowprec.run("quantize", None, {"model": tmp_path / "run", "output_dir": "q"})
    assert "the system prompt ('Be brief.')" in capsys.readouterr().out

    digests = json.loads((tmp_path / "run/lowprec_run.json").read_text())["seen"]["questions"]
    folders = ["run", "q", "run/checkpoints/step-000001", *(["run/adapter"] if more else [])]
    for folder in folders:
        files = uploaded(tmp_path / folder)
        assert any(path.suffix in (".safetensors", ".gguf") for path in files)
        for secret in (tmp_path.name, "zebra", "020 7946", digests[:16]):
            assert [path for path in files if secret.encode() in path.read_bytes()] == []

    transformers.AutoModelForCausalLM.from_pretrained("run")
    monkeypatch.chdir(tmp_path / "q")
    for folder in folders:
        assert open_model(tmp_path / folder).training_info.run.seen.questions == digests
