"""llama.cpp reads our files as transformers reads the models that they came from, and we read llama.cpp's."""

import json

import gguf
import pytest
import torch
from tokenizers import AddedToken, Regex, Tokenizer, pre_tokenizers
from transformers import AutoModelForCausalLM, GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from lowprec.formats import FORMATS
from lowprec.gguf.container import Container
from lowprec.gguf.pretokenizers import PRE_TOKENIZERS
from lowprec.gguf.vocabulary import read_tokenizer
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.models.weights import read_weights
from lowprec.quant import dequantize
from tests import llama_cpp, tiny_models

TEXT = "The user and the assistant: what is it that you're for, in 2024? How this system is with that, and 100 of it."
AWKWARD = "It's  2024100, THEY'LL say\n\n\tthat  café costs $1,000.50 / 你好 🙂 x=a+b;   it \n"
FACTORS = {"short_factor": [1 + i / 4 for i in range(8)], "long_factor": [2.0 + i for i in range(8)]}
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
CASES = {arch: (arch, {}) for arch in tiny_models.ARCHITECTURES} | {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "gemma4 with experts": ("gemma4", tiny_models.GEMMA4_MOE),
    "qwen3_5, a value head for each key head": ("qwen3_5", {"linear_num_value_heads": 2}),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3}),
    "linear rope": ("llama", {"rope_parameters": LINEAR}),
    "yarn rope": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 256}}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "gemma3 linear rope": (
        "gemma3",
        {
            "rope_parameters": {
                "full_attention": LINEAR,
                "sliding_attention": {"rope_type": "default", "rope_theta": 50},
            }
        },
    ),
    "longrope, short": (
        "phi3",
        {"sliding_window": None, ORIGINAL: 256, "rope_parameters": {"rope_type": "longrope", **FACTORS}},
    ),
    "longrope, long": (
        "phi3",
        {"sliding_window": None, ORIGINAL: 32, "rope_parameters": {"rope_type": "longrope", **FACTORS}},
    ),
    "partial rope": ("phi3", {"sliding_window": None, "partial_rotary_factor": 0.75}),
}


def stock_logits(folder, ids):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model(ids[None]).logits[0].detach()


def our_logits(path, ids):
    return load_model(open_model(path), "cpu", torch.float32)(ids[None]).logits[0].detach()


def as_foreign(path):
    """The tokenizer that the file's standard keys alone describe."""
    metadata = Container(path).metadata
    return read_tokenizer("file", {key: value for key, value in metadata.items() if not key.startswith("lowprec.")})


def divergence(ours, theirs):
    return (ours.softmax(-1) * (ours.log_softmax(-1) - theirs.log_softmax(-1))).sum(-1).mean()


@pytest.fixture(scope="module", params=CASES)
def exported(request, tmp_path_factory):
    arch, changes = CASES[request.param]
    folder = tiny_models.build(arch, tmp_path_factory.mktemp("model"), **json.loads(json.dumps(changes)))
    return folder, llama_cpp.export(folder, tmp_path_factory.mktemp("gguf") / "model.gguf")


@pytest.mark.sweep
def test_reading_back_gives_the_same_model(exported):
    folder, path = exported
    original, again = open_model(folder), open_model(path)
    ids = torch.tensor(original.tokenizer.encode(TEXT))
    assert len(ids) > 2 * tiny_models.WINDOW
    torch.testing.assert_close(our_logits(path, ids), stock_logits(folder, ids), atol=0.03, rtol=0)
    text = f"<|turn|>{AWKWARD}<think> x<|over|>"
    assert again.tokenizer.encode(text) == original.tokenizer.encode(text) == as_foreign(path).encode(text)
    assert again.tokenizer.chat_template == original.tokenizer.chat_template
    stops = [token for token in ("<|endoftext|>", "<|over|>", "</s>") if token in again.tokenizer.get_vocab()]
    assert again.generation_config.eos_token_id == again.tokenizer.convert_tokens_to_ids(stops)
    assert again.context_length == original.context_length


def test_llama_cpp_agrees(exported):
    folder, path = exported
    source = open_model(folder)
    text = f"<|turn|>user\n{AWKWARD}<think> x<|over|>"
    assert llama_cpp.tokenize(path, text) == source.tokenizer.encode(text)
    ids, theirs = llama_cpp.logits(path, TEXT)
    assert len(ids) > 2 * tiny_models.WINDOW
    # llama.cpp has no sliding window for these two, which `quantize` says.
    limit = source.config.sliding_window if source.config.model_type in ("mistral", "phi3") else None
    torch.testing.assert_close(theirs[:limit], stock_logits(folder, ids)[:limit], atol=0.04, rtol=0)


def test_the_tiny_gemma_reaches_both_soft_caps(tmp_path):
    ids = torch.arange(260, 300)
    capped = stock_logits(tiny_models.build("gemma2", tmp_path / "capped"), ids)
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        assert (
            stock_logits(tiny_models.build("gemma2", tmp_path / cap, **{cap: None}), ids) - capped
        ).abs().max() > 0.5


@pytest.mark.parametrize(("arch", "format"), [*(("llama", name) for name in (*FORMATS, "bf16")), ("gpt2", "q4_0")])
def test_llama_cpp_agrees_on_each_format(arch, format, tmp_path):
    wide = tiny_models.WIDE if format in FORMATS and FORMATS[format].block > 32 else {}
    path = llama_cpp.export(tiny_models.build(arch, tmp_path / "model", **wide), tmp_path / "model.gguf", format)
    assert format == "bf16" or format in open_model(path).block_formats
    ids, theirs = llama_cpp.logits(path, TEXT)
    assert divergence(our_logits(path, ids), theirs) < 2e-3  # it rounds activations to 8 bits


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0"),
        ("distilbert/distilgpt2", "f16"),
        ("ibm-granite/granite-4.0-350m", "f16"),
    ],
)
@pytest.mark.slow
def test_real_models(name, format, tmp_path):
    llama_cpp.require()
    source = llama_cpp.real_model(name)
    path = llama_cpp.export(name, tmp_path / "model.gguf", format)
    text = f"{AWKWARD}{source.tokenizer.eos_token}{TEXT}"
    assert llama_cpp.tokenize(path, text) == source.tokenizer.encode(text)
    ids, theirs = llama_cpp.logits(path, TEXT)
    assert divergence(our_logits(path, ids), theirs) < 5e-3
    assert divergence(stock_logits(source.weight_files()[0].parent, ids), theirs) < 1e-2


@pytest.mark.parametrize("entry", PRE_TOKENIZERS, ids=lambda entry: entry.names[0])
def test_each_pre_tokenizer_splits_as_its_name_does_in_llama_cpp(entry, tmp_path):
    # With a token for every pair of bytes in the text, any difference in splitting shows.
    alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    text = AWKWARD + "camelCase don't  12345 ;/\n"
    [(symbols, _)] = alphabet.pre_tokenize_str(text)
    definition = json.loads(tiny_models.tokenizer_for("gpt2").backend_tokenizer.to_str()) | {"added_tokens": []}
    pairs = list(dict.fromkeys(zip(symbols, symbols[1:], strict=False)))
    tokens = [*sorted(alphabet.alphabet()), *map("".join, pairs), "say"]
    vocab = {token: index for index, token in enumerate([*tokens, "Ġsay"])}
    definition["model"] |= {"vocab": vocab, "merges": pairs, "ignore_merges": entry.ignore_merges}
    backend = Tokenizer.from_str(json.dumps(definition))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in entry.patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, alphabet])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
    path = llama_cpp.export(tiny_models.build("llama", tmp_path / "model", tokenizer), tmp_path / "model.gguf")
    assert Container(path).metadata["tokenizer.ggml.pre"] == entry.names[0]
    assert llama_cpp.tokenize(path, text) == tokenizer.encode(text)


@pytest.mark.parametrize(("arch", "kind"), [("llama", LlamaTokenizer), ("gemma2", GemmaTokenizer)])
def test_transformers_own_sentencepiece_classes(arch, kind, tmp_path, capsys):
    model = json.loads(tiny_models.tokenizer_for("mistral").backend_tokenizer.to_str())["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = kind(vocab=model["vocab"], merges=merges, bos_token="<s>", eos_token="</s>", add_bos_token=True)
    folder = tiny_models.build(arch, tmp_path / "model", tokenizer)
    path = llama_cpp.export(folder, tmp_path / "model.gguf")
    assert ("space after each special token" in capsys.readouterr().err) == (kind is LlamaTokenizer)
    assert open_model(path).tokenizer.encode(f" a</s>{TEXT}") == open_model(folder).tokenizer.encode(f" a</s>{TEXT}")
    assert llama_cpp.tokenize(path, AWKWARD + TEXT) == open_model(folder).tokenizer.encode(AWKWARD + TEXT)


@pytest.mark.parametrize(("strips", "name"), [(True, "tuned"), (False, "Phi-3-tuned")])
def test_white_space_after_added_tokens_follows_the_tokenizer_and_not_the_folder(strips, name, tmp_path):
    tokenizer = tiny_models.tokenizer_for("phi3")
    tokenizer.add_tokens([AddedToken("<|user|>", rstrip=strips, special=True, normalized=False)])
    path = llama_cpp.export(tiny_models.build("phi3", tmp_path / name, tokenizer), tmp_path / "model.gguf")
    text = "<|user|>\nwhat is it"
    assert llama_cpp.tokenize(path, text) == tokenizer.encode(text) == as_foreign(path).encode(text)


def test_a_file_of_rarer_types_stays_in_blocks(tmp_path):
    folder = tiny_models.build("llama", tmp_path / "model", hidden_size=256, intermediate_size=256)
    theirs, name = tmp_path / "theirs.gguf", "model.layers.0.mlp.up_proj.weight"
    llama_cpp.run("llama-quantize", llama_cpp.export(folder, tmp_path / "model.gguf"), theirs, "Q3_K_S", 1)
    source = open_model(theirs)
    assert source.stored_formats.keys() == source.layout.matrices.keys() and source.stored_formats[name] == "q6_k"
    stored = next(tensor for tensor in gguf.GGUFReader(theirs).tensors if tensor.name == "blk.0.ffn_up.weight")
    expected = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type))
    assert torch.equal(dequantize(dict(read_weights(source, blocks=True))[name]), expected)
    assert torch.equal(dequantize(open_model(theirs, for_decoding=True).read(stored.name)), expected)
    ids, logits = llama_cpp.logits(theirs, TEXT)
    assert divergence(our_logits(theirs, ids), logits) < 0.1 * divergence(stock_logits(folder, ids), logits)
