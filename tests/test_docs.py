"""The docs' Python snippets run, and their links lead somewhere."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import lowprec

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
ADDRESS = "http://127.0.0.1:8000"
TEXTS = {"card": "Where is my card", "euro": "Can I pay in euros"}


def page_id(page):
    return page.name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What the snippets take for granted: a classifier, its GGUF, a causal LM, and a file of new rows."""
    folder = tmp_path_factory.mktemp("docs")
    rows = [f"{text} {number}?,{label}" for label, text in TEXTS.items() for number in range(8)]
    for name in ("train.csv", "new.csv"):
        (folder / name).write_text("\n".join(["text,label", *rows]))
    lowprec.testing.tiny_model(folder / "base")
    settings = {
        "model": lowprec.testing.tiny_encoder(folder / "encoder"),
        "folds": 2,
        "dataset.source": folder / "train.csv",
    }
    lowprec.run("finetune", "task", settings | {"max_steps": 1, "output_dir": folder / "runs/finetune-1"})
    lowprec.run("quantize", None, {"model": folder / "runs/finetune-1", "output_dir": folder / "runs/quantize-1"})
    return folder


@pytest.fixture
def address(folder):
    command = [sys.executable, "-m", "lowprec", "run", "serve", f"model={folder}/runs/quantize-1", "port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()
        server.terminate()


@pytest.fixture
def ddp_model(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "group").as_uri(), rank=0, world_size=1)
    yield torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if SNIPPET.search(page.read_text("utf-8"))], ids=page_id)
def test_each_snippet_runs(page, folder, tmp_path, monkeypatch, request):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "lowprec": lowprec, "ids": torch.tensor([[1, 2, 3]]), "__name__": "__main__"}
    for snippet in SNIPPET.findall(page.read_text("utf-8")):
        if "accelerate(model" in snippet:
            names["model"] = transformers.AutoModelForCausalLM.from_pretrained("base")
        if "ddp_model" in snippet:
            names["ddp_model"] = request.getfixturevalue("ddp_model")
        if ADDRESS in snippet:
            snippet = snippet.replace(ADDRESS, request.getfixturevalue("address"))
        exec(compile(snippet, str(page), "exec"), names)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
