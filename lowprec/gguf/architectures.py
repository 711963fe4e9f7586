"""The one table of how each architecture is laid out in a GGUF file, for writing it and for reading it back."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Values = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    name: str  # llama.cpp's
    keys: Mapping[str, str]  # config attribute -> metadata key, after "<name>."
    modules: Mapping[str, str]  # transformers' module -> GGUF's; {} is the layer
    # Config values that a file cannot state, because llama.cpp fixes them or derives them from the others.
    fixed: Callable[[Values], Values]
    defaults: Values = field(default_factory=dict)  # llama.cpp's, for keys that a file may leave out
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    interleaves_rope: bool = False  # llama.cpp rotates neighbouring rows of Q and K, transformers each head's halves
    norm_offset: float = 0.0  # transformers' Gemma stores a norm's weight minus one
    ignores_window: bool = False  # llama.cpp attends past `sliding_window`

    def tensor_name(self, name: str) -> str:
        """GGUF's name for a key of `state_dict()`."""
        module, _, kind = name.rpartition(".")
        pattern, layers = re.sub(r"\.\d+\.", ".{}.", module), re.findall(r"\.(\d+)\.", module)
        return f"{self.modules[pattern].format(*layers)}.{kind}"

    def reorder(self, name: str, rows: Tensor, config: Any, *, back: bool = False) -> Tensor:
        """The rows of GGUF tensor `name` in the file's order, or `back` in transformers'. They may be bytes."""
        if not self.interleaves_rope or not re.search(r"\.attn_[qk]\.", name):
            return rows
        heads = config.num_attention_heads if ".attn_q." in name else config.num_key_value_heads
        order = torch.arange(len(rows), device=rows.device).view((heads, -1, 2) if back else (heads, 2, -1))
        return rows[order.transpose(1, 2).flatten()]

    def offset(self, name: str) -> float:
        """What the file adds to the values of GGUF tensor `name`."""
        return self.norm_offset if name.endswith("norm.weight") else 0.0


def _modules(layers: str, outside: dict[str, str], inside: dict[str, str]) -> dict[str, str]:
    return outside | {f"{layers}.{{}}.{module}": f"blk.{{}}.{name}" for module, name in inside.items()}


def _decoder(changes: dict[str, str]) -> dict[str, str]:
    outside = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
    inside = {
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    }
    return _modules("model.layers", outside, inside | changes)


def _silu(values: Values) -> Values:
    return {"hidden_act": "silu"}


def _qwen(values: Values) -> Values:
    return {"hidden_act": "silu", "layer_types": ["full_attention"] * values["num_hidden_layers"]}


def _gemma(period: int, layers_of_27b: int, **others: Any) -> Callable[[Values], Values]:
    def fixed(values: Values) -> Values:
        layers, width = values["num_hidden_layers"], values["hidden_size"] // values["num_attention_heads"]
        return {
            "hidden_activation": "gelu_pytorch_tanh",
            "attention_bias": False,
            "use_bidirectional_attention": False,
            "query_pre_attn_scalar": width if layers == layers_of_27b else values["head_dim"],
            "layer_types": ["sliding_attention" if (i + 1) % period else "full_attention" for i in range(layers)],
            **others,
        }

    return fixed


_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_WINDOW_KEYS = _KEYS | {"sliding_window": "attention.sliding_window"}
_GEMMA_KEYS = _WINDOW_KEYS | {"final_logit_softcapping": "final_logit_softcapping"}
_QK_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_GEMMA_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_LLAMA_ROPES = ("default", "linear", "yarn", "llama3", "longrope")

# By transformers' model_type.
ARCHITECTURES = {
    "llama": Architecture("llama", _KEYS, _decoder({}), _silu, rope_types=_LLAMA_ROPES, interleaves_rope=True),
    "mistral": Architecture(
        "llama", _WINDOW_KEYS, _decoder({}), _silu, rope_types=_LLAMA_ROPES, interleaves_rope=True, ignores_window=True
    ),
    "qwen2": Architecture("qwen2", _KEYS, _decoder({}), _qwen),
    "qwen3": Architecture("qwen3", _KEYS, _decoder(_QK_NORMS), lambda v: _qwen(v) | {"attention_bias": False}),
    "gemma2": Architecture(
        "gemma2",
        _GEMMA_KEYS | {"attn_logit_softcapping": "attn_logit_softcapping"},
        _decoder(_GEMMA_NORMS),
        _gemma(period=2, layers_of_27b=46),
        defaults={"sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        rope_types=("default",),
        norm_offset=1.0,
    ),
    "gemma3_text": Architecture(
        "gemma3",
        _GEMMA_KEYS,
        _decoder(_GEMMA_NORMS | _QK_NORMS),
        _gemma(period=6, layers_of_27b=62, attn_logit_softcapping=None),
        rope_types=("default", "linear"),
        norm_offset=1.0,
    ),
    "phi3": Architecture(
        "phi3",
        _WINDOW_KEYS,
        _decoder({"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}),
        _silu,
        rope_types=("default", "longrope"),
        ignores_window=True,
    ),
    "gpt2": Architecture(
        "gpt2",
        {
            "n_positions": "context_length",
            "n_embd": "embedding_length",
            "n_layer": "block_count",
            "n_inner": "feed_forward_length",
            "n_head": "attention.head_count",
            "layer_norm_epsilon": "attention.layer_norm_epsilon",
        },
        _modules(
            "transformer.h",
            {
                "transformer.wte": "token_embd",
                "transformer.wpe": "position_embd",
                "transformer.ln_f": "output_norm",
                "lm_head": "output",
            },
            {
                "ln_1": "attn_norm",
                "attn.c_attn": "attn_qkv",
                "attn.c_proj": "attn_output",
                "ln_2": "ffn_norm",
                "mlp.c_fc": "ffn_up",
                "mlp.c_proj": "ffn_down",
            },
        ),
        lambda values: {
            "activation_function": "gelu_new",
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
        },
        rope_types=(),
    ),
}
SUPPORTED = "Llama, Mistral, Qwen2, Qwen3, Gemma 2, Gemma 3, Phi-3 and GPT-2"
