"""Models of real shapes with random weights, for measuring speed and memory."""

import json
import multiprocessing
import tempfile

import torch
import transformers
from safetensors.torch import save_file

from lowprec.models import open_model
from lowprec.models.weights import weight_reader
from lowprec.testing import tiny_model

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads"
LLAMA_1B = dict(zip(_KEYS, (128256, 2048, 8192, 16, 8), strict=True), tie_word_embeddings=True)
LLAMA_7B = dict(zip(_KEYS, (32000, 4096, 11008, 32, 32), strict=True))
TOY = dict(zip(_KEYS, (512, 256, 64, 1, 8), strict=True))
# The published models' shapes.
FAMILIES = {
    "Qwen3-0.6B": dict(
        zip(_KEYS, (151936, 1024, 3072, 28, 8), strict=True),
        model_type="qwen3",
        num_attention_heads=16,
        head_dim=128,
        tie_word_embeddings=True,
    ),
    "Qwen3.5-0.8B": dict(
        zip(_KEYS, (248320, 1024, 3584, 24, 2), strict=True),
        model_type="qwen3_5_text",
        num_attention_heads=8,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "LFM2-350M": dict(
        zip(_KEYS, (65536, 1024, 6656, 16, 8), strict=True),
        model_type="lfm2",
        num_attention_heads=16,
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
    ),
    "Gemma-4-E2B": dict(
        zip(_KEYS, (262144, 1536, 6144, 35, 1), strict=True),
        model_type="gemma4_text",
        num_attention_heads=8,
        layer_types=[*["sliding_attention"] * 4, "full_attention"] * 7,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
    "LFM2-8B-A1B-in-8-layers": dict(
        zip(_KEYS, (65536, 2048, 7168, 8, 8), strict=True),
        model_type="lfm2_moe",
        layer_types=["conv", "conv", "full_attention", "conv"] * 2,
    ),
}


def _save(folder, shape, tokenizer):
    config = transformers.AutoConfig.for_model(
        **{"model_type": "llama", "num_attention_heads": 32, "max_position_embeddings": 4096} | shape
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    values = torch.randn(2**20 + 7).mul(0.02).bfloat16()  # repeated at a period that no width divides
    config.architectures, files = [type(model).__name__], {}
    config.save_pretrained(folder)
    stored = {name: buffer for name, buffer in model.named_buffers() if name in model.state_dict()}
    for index, (name, empty) in enumerate([*model.named_parameters(), *stored.items()]):  # a file each, to spare memory
        weight = torch.empty_like(empty, device="cpu", requires_grad=False)
        for part in weight.view(-1).split(len(values)):
            part.copy_(values[: len(part)] if weight.ndim > 1 else 1)
        files[name], values = f"model-{index:05}.safetensors", values.roll(12345)
        save_file({name: weight}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    with tempfile.TemporaryDirectory() as spare:
        made = transformers.AutoTokenizer.from_pretrained(tokenizer or tiny_model(spare))
        if not tokenizer:  # rows with no token would be spared the search for the likeliest
            made.add_tokens([f"<{index}>" for index in range(len(made), config.vocab_size)])
        made.save_pretrained(folder)


def save_random(folder, shape, tokenizer=SMALL):
    """With no `tokenizer`, one is built on the spot. A process of its own keeps the weights out of later peaks."""
    maker = multiprocessing.get_context("spawn").Process(target=_save, args=(folder, shape, tokenizer))
    maker.start(), maker.join()
    if maker.exitcode:
        raise SystemExit(f"Could not write {folder}")
    return str(folder)


def save_first_layers(folder, model, layers):
    """A real model, cut to its first layers."""
    source = open_model(model)
    read, source.config.num_hidden_layers = weight_reader(source), layers
    source.config.save_pretrained(folder)
    source.tokenizer.save_pretrained(folder)
    names = source.skeleton(torch.float32).state_dict().keys() & source.layout.shapes.keys()
    save_file({name: read(name) for name in names}, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
