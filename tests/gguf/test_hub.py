"""Repositories of GGUF files, on a mock of the hub, and models in several parts."""

import shutil

import pytest
import torch
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

from lowprec import ConfigError
from lowprec.cli import main
from lowprec.gguf.names import models_among, parts_of, quantization_of
from lowprec.models import open_model
from lowprec.models.weights import read_weights
from tests import llama_cpp, mock_hub, tiny_models


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    model = tiny_models.build("llama", root / "acme/tiny")
    for name in ("many", "one", "configured"):
        (root / "acme" / name).mkdir()
    q4_0 = llama_cpp.export(model, root / "acme/many/tiny-q4_0.gguf", "q4_0")
    llama_cpp.export(model, root / "acme/many/tiny.Q8_0.gguf", "q8_0")
    copies = ["many/mmproj-Q8_0.gguf", "many/a-F16.gguf", "many/b-fp16.gguf", "one/tiny.gguf", "tiny/tiny-Q4_0.gguf"]
    for name in (*copies, "configured/a-Q4_0.gguf", "configured/a-Q5_K_M.gguf", "tiny/pytorch_model.bin"):
        shutil.copy(q4_0, root / "acme" / name)
    (root / "acme/configured/config.json").write_text('{"model_type": "llama"}')
    return root


@pytest.fixture
def hub(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock_hub.serve(root, tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("acme/many:Q4_0", "tiny-q4_0.gguf"),
        ("acme/many:q8_0", "tiny.Q8_0.gguf"),
        ("acme/many/b-fp16.gguf", "b-fp16.gguf"),
        ("acme/one", "tiny.gguf"),
        ("acme/tiny:Q4_0", "tiny-Q4_0.gguf"),
    ],
)
def test_one_file_is_fetched_once(name, file, hub):
    assert [open_model(name).weight_files()[0].name for _ in range(2)] == [file, file]
    assert hub.sent == [file]


def test_a_model_may_mention_its_importance_matrix():
    names = ["M-Q4_K_M-imatrix.gguf", "M-Q8_0.gguf", "M-f16-imatrix.gguf", "imatrix_unsloth.gguf", "mmproj-Q8_0.gguf"]
    assert models_among(names) == names[:2]


def test_draft_heads_are_no_models():
    models = ["M-MTP-Q8_0.gguf", "M-Q4_0.gguf"]
    heads = ["MTP/mtp-M-Q4_0.gguf", "MTP/M-MTP-Q4_0.gguf", "dflash-M-Q4_0.gguf", "M-eagle3-F16.gguf", "DSpark-M.gguf"]
    assert models_among(heads + models) == models
    assert models_among(["m-mtp-Q4_0.gguf"]) == ["m-mtp-Q4_0.gguf"]


@pytest.mark.parametrize("name", ["acme/many:Q4_0", "hf.co/acme/many:Q4_0", "acme/one"])
def test_what_was_fetched_opens_offline(name, hub, monkeypatch):
    digest = open_model(name).digest()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model(name).digest() == digest
    with pytest.raises(ConfigError, match="could not be fetched"):
        open_model("acme/many:Q8_0")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acme/many", "holds 4 GGUF models. Choose one, as in acme/many/a-F16.gguf, from: /a-F16.gguf, /b-fp16.gguf, "),
        ("acme/configured", "from: :Q4_0, :Q5_K_M\n"),
        ("acme/configured:Q5_K", "has no 'Q5_K'. Choose one, as in acme/configured:Q4_0"),
        ("acme/configured:", "has no ''"),
        ("acme/many:F16", "holds 2 F16 models"),
        ("acme/many/../one/tiny.gguf", "has no '../one/tiny.gguf'"),
        ("acme/absent:Q4_0", "neither a file or folder here nor a model on the"),
    ],
)
def test_an_unclear_name_lists_the_choices_and_fetches_no_weights(name, message, hub, capsys):
    for command in (["download", name], ["run", "generate", f"model={name}"]):
        assert main(command) == 2
        assert message in capsys.readouterr().err
    assert set(hub.sent) <= {"config.json"}


def test_download_fetches_one_quantization_or_one_copy_of_the_weights(hub, tmp_path, capsys):
    assert main(["download", "acme/many:Q8_0", "--output-dir", "here"]) == 0
    assert hub.sent == ["tiny.Q8_0.gguf"] and open_model(capsys.readouterr().out.strip()).block_formats == ["q8_0"]
    assert main(["download", "acme/tiny"]) == 0
    assert [name for name in hub.sent[1:] if name.endswith((".bin", ".gguf", ".safetensors"))] == ["model.safetensors"]
    assert open_model("acme/tiny").block_formats == []


def test_a_split_model_opens_by_any_part_here_or_on_the_hub(hub, root):
    whole, folder = root / "acme/many/tiny-q4_0.gguf", root / "acme/split/Q4_0"
    folder.mkdir(parents=True)
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 9, "--no-tensor-first-split", whole, folder / "tiny")
    parts, expected = sorted(folder.iterdir()), dict(read_weights(open_model(whole)))
    assert len(parts) > 2
    for name in (folder, parts[1], "acme/split:q4_0", f"acme/split/Q4_0/{parts[-1].name}"):
        source = open_model(name)
        assert all(torch.equal(weight, expected[key]) for key, weight in read_weights(source))
        assert [path.name for path in source.weight_files()] == [path.name for path in parts]
    shutil.copy(parts[1], parts[2])
    with pytest.raises(ConfigError, match="is not part 3 of"):
        open_model(parts[0])
    parts[2].unlink()
    for name in (parts[0], "acme/split:q4_0"):
        with pytest.raises(ConfigError, match=parts[2].name):
            open_model(name)
    with pytest.raises(ConfigError, match="found by their names"):
        open_model(parts[0].rename(folder / "renamed.gguf"))


@given(
    st.sampled_from(["Qwen3-4B-", "smollm2-1.7b-instruct-", "Llama-2-7B.", "x.i1-", "BF16/gemma-qat-q4_0-"]),
    st.sampled_from(["Q4_K_M", "IQ4_XS", "Q6_K", "UD-Q4_K_XL", "Q4_0_4_8", "TQ1_0", "BF16", "F16", "MXFP4"]),
    st.sampled_from([str.lower, str.upper]),
    st.integers(1, 12),
)
def test_names_give_their_quantization_and_parts(stem, label, case, count):
    endings = [f"-{number:05}-of-{count:05}" for number in range(1, count + 1)] if count > 1 else [""]
    names = [f"{stem}{case(label)}{ending}.gguf" for ending in endings]
    assert models_among(["README.md", "imatrix.gguf", f"mmproj-{label}.gguf", *names]) == names[:1]
    assert parts_of(names[-1]) == names and quantization_of(names[0]) == label
