"""Models of real shapes with random weights, for measuring speed and memory."""

import json
import multiprocessing
import tempfile

import torch
import transformers
from safetensors.torch import save_file

from lowprec.testing import tiny_model

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads"
LLAMA_1B = dict(zip(_KEYS, (128256, 2048, 8192, 16, 8), strict=True), tie_word_embeddings=True)
LLAMA_7B = dict(zip(_KEYS, (32000, 4096, 11008, 32, 32), strict=True))
TOY = dict(zip(_KEYS, (512, 256, 64, 1, 8), strict=True))


def _save(folder, shape, tokenizer):
    config = transformers.LlamaConfig(num_attention_heads=32, max_position_embeddings=4096, **shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    values = torch.randn(2**20 + 7).mul(0.02).bfloat16()  # repeated at a period that no width divides
    config.architectures, files = [type(model).__name__], {}
    config.save_pretrained(folder)
    for index, (name, empty) in enumerate(model.named_parameters()):  # a file each, so that memory stays small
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
