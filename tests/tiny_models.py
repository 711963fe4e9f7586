"""A tiny random model of each architecture that GGUF export knows, with the kind of tokenizer its family has.

Each has grouped heads where it can, a sliding window of 16 where it has one, norms and biases that are not at their
initial values, and, for Gemma 2, logits beyond the soft caps.
"""

import copy
import string
from pathlib import Path

import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lowprec import architectures, testing

ARCHITECTURES = tuple(name.removesuffix("_text") for name in architectures.ARCHITECTURES)
WINDOW = 16

_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
_GEMMA = {**_SHAPE, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN35 = {
    **_SHAPE,
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_theta": 500.0,
}
_GRANITE = {
    **_SHAPE,
    "embedding_multiplier": 3,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_LFM2 = {**_SHAPE, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
# Gemma 4 does not scale its attention scores, so gains near 1 would make them far sharper than a trained model's.
_GEMMA4_HEAD_GAIN = 0.4
GEMMA4_MOE = {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
_CONFIGS = {
    "qwen3_moe": {**_SHAPE, **_EXPERTS, "head_dim": 32, "norm_topk_prob": True},
    "qwen3_5": _QWEN35,
    "qwen3_5_moe": {**_QWEN35, **_EXPERTS, "shared_expert_intermediate_size": 64},
    "lfm2": {**_LFM2, "intermediate_size": 130, "block_multiple_of": 32},
    "lfm2_moe": {**_LFM2, **_EXPERTS, "num_dense_layers": 1},
    "ministral3": {
        **_SHAPE,
        "head_dim": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 64.0,
            "original_max_position_embeddings": WINDOW,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "gemma4": {
        **_SHAPE,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": WINDOW,
        "hidden_size_per_layer_input": 32,
        "final_logit_softcapping": 4.0,
    },
    "gemma4_unified": {
        **_SHAPE,
        "layer_types": ["sliding_attention", "full_attention"],
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": WINDOW,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "final_logit_softcapping": 4.0,
    },
    "llama": {**_SHAPE, "num_attention_heads": 8, "rope_theta": 500.0},
    "mistral": {**_SHAPE, "head_dim": 32, "sliding_window": WINDOW},
    "qwen2": {**_SHAPE, "tie_word_embeddings": True},
    "qwen3": {**_SHAPE, "head_dim": 32},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0},
    "gemma3": {**_GEMMA, "num_hidden_layers": 6},
    "phi3": {**_SHAPE, "original_max_position_embeddings": 1024, "sliding_window": WINDOW},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 1024},
    "granite": _GRANITE,
    "granitemoehybrid": {
        **_GRANITE,
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 96,
        "position_embedding_type": "rope",
    },
    "smollm3": {**_SHAPE, "num_hidden_layers": 5},
}
_WORDS = testing._WORDS + " 2024 100"
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _template(bos: bool, start: str, end: str) -> str:
    return (
        ("{{ bos_token }}" if bos else "")
        + f"{{% for m in messages %}}{{{{ '{start}' + m['role'] + '\\n' + m['content'] + '{end}\\n' }}}}{{% endfor %}}"
        + f"{{% if add_generation_prompt %}}{{{{ '{start}assistant\\n' }}}}{{% endif %}}"
    )


def _byte_level(arch: str) -> Tokenizer:
    vocab, merges = testing._vocabulary([], pre_tokenizers.ByteLevel.alphabet(), words=_WORDS)
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=arch == "llama"))
    backend.decoder = decoders.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=arch == "gpt2")
    if arch != "gpt2":
        split = pre_tokenizers.Split(Regex(_SPLIT % ("{1,3}" if arch == "llama" else "")), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, backend.pre_tokenizer])
    if arch.startswith("qwen"):
        backend.normalizer = normalizers.NFC()
    return backend


def _sentencepiece(arch: str) -> Tokenizer:
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab, merges = testing._vocabulary(first, [*string.ascii_letters, *string.digits, *".,?▁"], "▁", _WORDS)
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if arch.startswith("gemma"):
        backend.normalizer = normalizers.Replace(" ", "▁")
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(first[:3])
    return backend


# Changes that make most rows whole blocks of 256.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.07}


def tokenizer_for(arch: str) -> PreTrainedTokenizerFast:
    pieces = arch in ("mistral", "phi3") or arch.startswith("gemma")
    backend = _sentencepiece(arch) if pieces else _byte_level(arch)
    bos = "<s>" if pieces else "<|begin_of_text|>" if arch == "llama" else None
    start, end = "<|turn|>", "<|over|>"
    backend.add_special_tokens([token for token in (bos, "<|endoftext|>", start, end) if token])
    backend.add_tokens([AddedToken("<think>", normalized=False)])
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", pair=f"{bos} $A $B", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=bos,
        eos_token="<|endoftext|>",
        unk_token="<unk>" if pieces else None,
        chat_template=_template(bool(bos), start, end),
    )


def build(arch: str, folder, tokenizer=None, **changes) -> Path:
    """Save the model in `folder`; `changes` replace values of its config."""
    tokenizer = tokenizer or tokenizer_for(arch)
    values = {
        **_CONFIGS.get(arch, _SHAPE),
        "vocab_size": len(tokenizer) + 3,  # real embeddings often have spare rows
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
        "initializer_range": 0.15,
    }
    if arch == "gemma4":
        values["vocab_size_per_layer_input"] = (values | changes)["vocab_size"]
    config = AutoConfig.for_model(
        f"{arch}_text" if f"{arch}_text" in architectures.ARCHITECTURES else arch, **copy.deepcopy(values | changes)
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for name, tensor in model.state_dict().items():  # a few stored buffers too
            if tensor.ndim == 1:
                tensor.add_(0.2 * torch.randn_like(tensor))
            if name.endswith("A_log"):
                tensor.sub_(4)  # so that the state lasts for many tokens
            if arch.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
                tensor.mul_(_GEMMA4_HEAD_GAIN)
    return testing._save(model, tokenizer, folder)
