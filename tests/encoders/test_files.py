"""Encoders as GGUF files: our runtime against transformers and llama.cpp, and the tokenizers' round trip."""

import contextlib
import dataclasses
import json
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection

import gguf
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from lowprec.architectures.encoders import ENCODERS
from lowprec.encoders.gguf_file import is_encoder, read_encoder, write_encoder
from lowprec.encoders.pooling import Pooling
from lowprec.encoders.runtime import Embedder
from lowprec.encoders.weights import EncoderWeights
from lowprec.errors import ConfigError
from lowprec.formats import FILE_FORMATS
from lowprec.gguf.container import Container
from lowprec.gguf.encoder_vocabulary import describe_tokenizer, read_tokenizer
from tests import llama_cpp
from tests.encoders.tiny import random_texts, stock_means, stock_states, tiny_encoder
from tests.numbers import error, threads

TEXTS = [
    "Where is my new card?",
    "the transfer hasn't arrived, and I was charged 12 euros twice for it last week",
    "ok",
]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]


def tiny_tokenizer(family):
    options = {"vocab_size": 290, "special_tokens": SPECIAL, "show_progress": False}
    if family == "xlm-roberta":
        tokenizer, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **options)
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    elif family in ("roberta", "modernbert"):
        tokenizer, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(**options)
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer.initial_alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.train_from_iterator(TEXTS[:2], trainer)
    tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer


def llama_embeddings(path, texts=TEXTS):
    """From its server, since llama-embedding can exit before it has printed everything."""
    llama_cpp.require()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "-m", path, "--embeddings", "--port", str(port), "-t", "1", "-c", "128", "-np", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                connection = HTTPConnection("127.0.0.1", port, timeout=60)
                with contextlib.closing(connection), contextlib.suppress(ConnectionError):
                    connection.request("POST", "/v1/embeddings", json.dumps({"input": list(texts)}))
                    if (reply := connection.getresponse()).status != 503:  # which says that it is still loading
                        return [item["embedding"] for item in json.load(reply)["data"]]
                time.sleep(0.05)
            pytest.fail("llama-server could not load the file")
        finally:
            server.kill()


def tiny_weights(family, mode="mean", **settings):
    return EncoderWeights.from_model(tiny_encoder(family, **settings), tiny_tokenizer(family), Pooling(mode))


@pytest.mark.parametrize("family", ENCODERS)
def test_a_file_gives_transformers_embeddings_and_keeps_the_tokenizer_and_metadata(family, tmp_path):
    metadata = {"general.name": "tiny", "lowprec.head": [0.5, -2.0], "lowprec.labels": ["a", "b"]}
    weights = dataclasses.replace(tiny_weights(family), metadata=metadata)
    write_encoder(path := tmp_path / "a.gguf", weights)
    embedder, texts = Embedder.open(path), random_texts()
    types = [[place % 2 for place in range(len(text))] for text in texts] if family == "bert" else None
    got = embedder.embed(texts, types)
    assert got.dtype == np.float32 and embedder.embed([]).shape == (0, 64)
    assert error(torch.from_numpy(got), stock_means(tiny_encoder(family).double(), texts, types)) < 2e-5
    assert embedder.metadata == metadata and embedder.spec == weights.spec and is_encoder(Container(path).metadata)
    assert embedder.tokenizer.get_vocab() == weights.tokenizer.get_vocab()
    for text in [*TEXTS, "Ünknown  <s> 字"]:
        assert embedder.tokenizer.encode(text, "ok").ids == weights.tokenizer.encode(text, "ok").ids


@pytest.mark.parametrize("format", FILE_FORMATS)
def test_each_format_computes_the_values_that_the_gguf_package_reads(format, tmp_path):
    write_encoder(path := tmp_path / "a.gguf", tiny_weights("bert", intermediate_size=256).quantized(format))
    model, texts = tiny_encoder("bert", intermediate_size=256), random_texts()
    paths = ENCODERS["bert"].paths(2)
    for tensor in gguf.GGUFReader(path).tensors:
        name, _, kind = tensor.name.rpartition(".")
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        model.get_parameter(f"{paths[name]}.{kind}").data.copy_(values)
    assert error(torch.from_numpy(Embedder.open(path).embed(texts)), stock_means(model, texts)) < 0.02
    assert format.removesuffix("_m").upper() in gguf.LlamaFileType(Container(path).metadata["general.file_type"]).name


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "bf16"])
@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
def test_embedding_is_batch_invariant(family, format):
    embedder = Embedder(dataclasses.replace(tiny_weights(family).quantized(format), pooling=Pooling(normalize=True)))
    texts = random_texts((3, 190, 1, 33, 17, *[150] * 13, 5))
    with threads(3):
        together = embedder.embed(texts)
    assert np.array_equal(together, np.concatenate([embedder.embed([text]) for text in texts]))


def test_every_kernel_set_embeds(kernels):
    weights, texts = tiny_weights("mpnet").quantized("q8_0"), random_texts()
    assert error(torch.from_numpy(Embedder(weights).embed(texts)), stock_means(tiny_encoder("mpnet"), texts)) < 0.03


def test_a_prompt_is_left_out_in_every_pass():
    weights = dataclasses.replace(tiny_weights("bert"), pooling=Pooling(include_prompt=False))
    texts, prompts = random_texts([150] * 15), range(15)
    expected = [
        states[skip:].mean(0) for states, skip in zip(stock_states(tiny_encoder("bert"), texts), prompts, strict=True)
    ]
    assert error(torch.from_numpy(Embedder(weights).embed(texts, prompt_lengths=prompts)), torch.stack(expected)) < 2e-5


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("bert", "mean"),
        ("distilbert", "cls"),
        ("roberta", "lasttoken"),
        ("xlm-roberta", "mean"),
        ("modernbert", "mean"),
    ],
)
def test_llama_cpp_gives_the_same_embeddings(family, mode, tmp_path):
    assert write_encoder(path := tmp_path / "a.gguf", tiny_weights(family, mode).quantized("q8_0")) is None
    theirs, embedder = llama_embeddings(path), Embedder.open(path)
    ours = embedder.embed([embedder.tokenizer.encode(text).ids for text in TEXTS])
    assert F.cosine_similarity(torch.tensor(theirs), torch.from_numpy(ours)).min() > 0.999


@pytest.mark.parametrize(
    ("family", "settings", "architecture", "lacking"),
    [
        ("mpnet", {}, "lowprec-mpnet", "its architecture"),
        ("modernbert", {"norm_bias": True}, "lowprec-modernbert", "its architecture"),
        ("modernbert", {"layer_types": ["sliding_attention"] * 3}, "lowprec-modernbert", "its architecture"),
        ("bert", {"mode": "max"}, "bert", "max pooling"),
    ],
)
def test_what_llama_cpp_lacks_is_named(family, settings, architecture, lacking, tmp_path):
    assert write_encoder(path := tmp_path / "a.gguf", tiny_weights(family, **settings)) == lacking
    assert Container(path).metadata["general.architecture"] == architecture


@given(st.lists(st.text("a#▁ ", min_size=1, max_size=4), unique=True), st.booleans())
def test_any_vocabulary_reads_back(tokens, wordpiece):
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *tokens])}
    tokenizer = tiny_tokenizer("bert")
    tokenizer.model = (
        models.WordPiece(vocabulary, unk_token="<unk>") if wordpiece else models.WordLevel(vocabulary, "<unk>")
    )
    tokenizer.add_tokens(["added"])
    metadata = describe_tokenizer(tokenizer, len(vocabulary) + 3)
    assert json.loads(read_tokenizer("a", metadata).to_str()) == json.loads(tokenizer.to_str())
    assert len(set(metadata["tokenizer.ggml.tokens"])) == len(vocabulary) + 3


def test_a_folder_opens_in_16_bits(tmp_path):
    model, texts = tiny_encoder("roberta").bfloat16(), random_texts()
    model.save_pretrained(tmp_path)
    PreTrainedTokenizerFast(tokenizer_object=tiny_tokenizer("roberta")).save_pretrained(tmp_path)
    assert error(torch.from_numpy(Embedder.open(tmp_path).embed(texts)), stock_means(model.double(), texts)) < 2e-5
    model.encoder.layer[1].output.dense = torch.nn.Identity()
    model.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="lacks 2 of its weights"):
        Embedder.open(tmp_path)


def test_damaged_and_newer_files_are_refused(tmp_path):
    write_encoder(path := tmp_path / "a.gguf", tiny_weights("bert"))
    whole = path.read_bytes()
    for data, message in [
        (whole[:-100], "damaged"),
        (whole.replace(b"blk.1.ffn_up.weight", b"blk.7.ffn_up.weight"), "ffn_up.weight is missing"),
        (whole.replace(b'{"version": 1, "spec"', b'{"version": 2, "spec"'), "newer lowprec"),
        (whole.replace(b"lowprec.encoder\x08", b"another.encoder\x08"), "not an encoder that lowprec wrote"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ConfigError, match=message):
            read_encoder(path)


def test_a_file_opens_without_transformers(tmp_path):
    write_encoder(path := tmp_path / "a.gguf", tiny_weights("bert").quantized("q4_0"))
    script = (
        "import pathlib, sys; from lowprec.encoders.runtime import Embedder;"
        "print(Embedder.open(pathlib.Path(sys.argv[1])).embed([[5, 6]]).shape, 'transformers' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).strip() == "(1, 64) False"
