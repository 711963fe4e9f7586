"""Gemma 2: a norm after each part as well as before it, soft caps, and a window on every other layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lowprec.architectures.base import WINDOW_KEY, Architecture, Inexpressible, Values, activation, window_by_type
from lowprec.architectures.spec import Attention, FeedForward, FeedForwardPart, ModelSpec


class Gemma(Architecture):
    """What every generation shares."""

    keys = {**Architecture.keys, **WINDOW_KEY, "final_logit_softcapping": "final_logit_softcapping"}
    layer_modules = {
        **Architecture.layer_modules,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    norm_offset = 1.0
    period: int  # llama.cpp gives full attention to the last layer of each so many
    layers_of_27b: int  # by which llama.cpp knows the one size that scales its scores otherwise

    def spec(self, values: Values) -> ModelSpec:
        if values.get("use_bidirectional_attention"):
            raise Inexpressible("use_bidirectional_attention=True")
        cap = values["final_logit_softcapping"] or 0.0
        return replace(super().spec(values), embedding_scale=values["hidden_size"] ** 0.5, logit_cap=cap)

    def attention(self, values: Values, index: int) -> Attention:
        return replace(super().attention(values, index), scale=values["query_pre_attn_scalar"] ** -0.5)

    def window(self, values: Values, index: int) -> int:
        return window_by_type(values, index)

    def feed_forward(self, values: Values, index: int) -> FeedForwardPart:
        return FeedForward(values["intermediate_size"], activation(values, "hidden_activation"))

    def fixed(self, values: Values) -> Values:
        layers, share = values["num_hidden_layers"], values["hidden_size"] // values["num_attention_heads"]
        kinds = ["sliding_attention" if number % self.period else "full_attention" for number in range(1, layers + 1)]
        return {
            "hidden_activation": "gelu_pytorch_tanh",
            "attention_bias": False,
            "use_bidirectional_attention": False,
            "query_pre_attn_scalar": share if layers == self.layers_of_27b else values["head_dim"],
            "layer_types": kinds,
        }


class Gemma2(Gemma):
    title, model_type, gguf_name = "Gemma 2", "gemma2", "gemma2"
    keys = {**Gemma.keys, "attn_logit_softcapping": "attn_logit_softcapping"}
    defaults: Mapping[str, Any] = {
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    rope_types = ("default",)
    period, layers_of_27b = 2, 46

    def attention(self, values: Values, index: int) -> Attention:
        return replace(super().attention(values, index), cap=values["attn_logit_softcapping"] or 0.0)
