"""A hub model's revisions, and adapters on the hub, against a mock of it."""

import json
import shutil

import pytest
import torch

import lowprec
from lowprec import ConfigError
from lowprec.cli import main
from lowprec.models import open_model
from lowprec.models.weights import read_weights
from tests import llama_cpp, mock_hub, tiny_models


@pytest.fixture
def root(tmp_path, monkeypatch):
    root = tmp_path / "hub"
    for name, spread in (("tiny", 0.1), ("tiny@1.0", 0.2)):
        folder = tiny_models.build("llama", root / "acme" / name, initializer_range=spread)
        llama_cpp.export(folder, folder / "tiny-Q8_0.gguf", "q8_0")
    monkeypatch.chdir(tmp_path)
    with mock_hub.serve(root, tmp_path / "cache", monkeypatch):
        yield root / "acme"


def same(first, second):
    return all(torch.equal(a, b) for (_, a), (_, b) in zip(read_weights(first), read_weights(second), strict=True))


def test_a_revision_is_fetched(root, capsys):
    old = root / "tiny@1.0"
    assert same(open_model("acme/tiny@1.0"), open_model(old)) and not same(open_model("acme/tiny"), open_model(old))
    for name in ("acme/tiny:Q8_0", "acme/tiny/tiny-Q8_0.gguf"):
        assert same(open_model(f"{name}@1.0"), open_model(old / "tiny-Q8_0.gguf"))
        with pytest.raises(ConfigError, match="no branch, tag or commit 'v9'"):
            lowprec.load(name, revision="v9")
    assert main(["download", "acme/tiny", "--revision", "1.0"]) == 0
    assert same(open_model(capsys.readouterr().out.strip()), open_model(old))


@pytest.mark.parametrize("recipe", ["finetune", "quantize", "generate", "evaluate", "serve"])
def test_every_recipe_refuses_a_revision_that_is_not_there(recipe, root):
    with pytest.raises(ConfigError, match="acme/tiny has no branch, tag or commit 'v9'"):
        lowprec.run(recipe, None, ["model=acme/tiny", "revision=v9"])
    with pytest.raises(ConfigError, match="is local"):
        lowprec.run(recipe, None, [f"model={root / 'tiny'}", "revision=1.0"])


def test_an_adapter_records_its_bases_revision_and_opens_from_the_hub(root):
    settings = ["model=acme/tiny", "revision=1.0", "max_steps=1", "dtype=fp32", "device=cpu", "output_dir=out"]
    lowprec.run("finetune", "lora", settings)
    folder = shutil.copytree("out/adapter", root / "adapter")
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("acme/tiny", "1.0")
    for names in (["acme/adapter"], ["acme/tiny", "acme/adapter"], [root / "tiny@1.0", "acme/adapter@main"]):
        assert same(open_model(*names), open_model("out"))
    for adapter, message in (("acme/absent", "Cannot open adapter=acme/absent"), ("out/typo", "no folder or hub name")):
        with pytest.raises(ConfigError, match=message):
            open_model("acme/tiny", adapter)
