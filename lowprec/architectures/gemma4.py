"""Gemma 4's text model. Its full layers have wider heads than its sliding ones.

The E models add an embedding for each layer, and their last layers read earlier ones' keys and values. The larger ones
use keys as values, and may have experts beside each feed-forward part.
"""

import re
from dataclasses import replace

from lowprec.architectures.base import (
    QK_NORMS,
    Architecture,
    Inexpressible,
    Shapes,
    Values,
    activation,
    expert_tensors,
    window_by_type,
)
from lowprec.architectures.gemma2 import Gemma
from lowprec.architectures.rotary import DEFAULT_BASE, Rotary
from lowprec.architectures.spec import Attention, DenseAndExperts, Experts, FeedForward, FeedForwardPart, ModelSpec

_FULL, _SLIDING = "full_attention", "sliding_attention"
_PATTERN, _SHARED = "attention.sliding_window_pattern", "attention.shared_kv_layers"
_KEY_HEADS, _WIDTHS, _INPUT_WIDTH = "attention.head_count_kv", "feed_forward_length", "embedding_length_per_layer_input"
_EXPERT_KEYS = {
    "num_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}


class Gemma4(Architecture):
    title, model_type, gguf_name = "Gemma 4", "gemma4_text", "gemma4"
    keys = {name: key for name, key in Gemma.keys.items() if key not in (_KEY_HEADS, _WIDTHS)}
    modules = {
        **Gemma.modules,
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
    }
    layer_modules = {
        **Gemma.layer_modules,
        **QK_NORMS,
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": "ffn_gate_inp",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }
    layer_tensors = {
        **expert_tensors("experts"),
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }
    rope_types = ("proportional",)

    def spec(self, values: Values) -> ModelSpec:
        if values.get("use_bidirectional_attention") == "all":  # "vision" leaves a text causal
            raise Inexpressible("use_bidirectional_attention=all")
        if activation(values, "hidden_activation") != "gelu":
            raise Inexpressible(f"hidden_activation={values['hidden_activation']}")
        return replace(
            super().spec(values),
            embedding_scale=values["hidden_size"] ** 0.5,
            logit_cap=values["final_logit_softcapping"] or 0.0,
            layer_input_width=values["hidden_size_per_layer_input"] or 0,
        )

    def attention(self, values: Values, index: int) -> Attention:
        kinds, unshared = values["layer_types"], _unshared_layers(values)
        alike = [earlier for earlier in range(unshared) if kinds[earlier] == kinds[index]]
        if not alike:
            raise Inexpressible(f"num_kv_shared_layers={values['num_kv_shared_layers']}")
        return replace(
            super().attention(_of_layer(values, index), index),
            scale=1.0,
            normed_values=True,
            values_are_keys=values["attention_k_eq_v"] and kinds[index] == _FULL,
            keys_from=alike[-1] if index >= unshared else None,
        )

    def window(self, values: Values, index: int) -> int:
        return window_by_type(values, index)

    def rotary(self, values: Values, index: int) -> Rotary:
        return self.rotary_from(values["rope_parameters"][values["layer_types"][index]], values)

    def feed_forward(self, values: Values, index: int) -> FeedForwardPart:
        dense = FeedForward(_inner_width(values, index), "gelu")
        if not values["enable_moe_block"]:
            return dense
        return DenseAndExperts(dense, Experts(values["num_experts"], values["top_k_experts"], "gelu"))

    def fixed(self, values: Values) -> Values:
        return {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}

    def stated(self, values: Values) -> Values:
        last = _of_layer(values, values["num_hidden_layers"] - 1)  # which is always a full one
        return last | {"rope_parameters": values["rope_parameters"][_FULL]}

    def more_keys(self, values: Values) -> Values:
        _check_statable(self, values)
        layers, width = range(values["num_hidden_layers"]), values["head_dim"]
        experts = {key: values[name] for name, key in _EXPERT_KEYS.items()} if values["enable_moe_block"] else {}
        return experts | {
            _PATTERN: [kind == _SLIDING for kind in values["layer_types"]],
            _SHARED: values["num_kv_shared_layers"],
            _INPUT_WIDTH: values["hidden_size_per_layer_input"] or 0,
            _KEY_HEADS: [_of_layer(values, index)["num_key_value_heads"] for index in layers],
            _WIDTHS: [_inner_width(values, index) for index in layers],
            "attention.key_length_swa": width,
            "attention.value_length_swa": width,
            "rope.dimension_count_swa": width,
            "rope.freq_base_swa": float(values["rope_parameters"][_SLIDING]["rope_theta"]),
        }

    def claims(self, keys: Values) -> bool:
        return True

    def values_from(self, keys: Values) -> Values:
        experts = {name: keys[key] for name, key in _EXPERT_KEYS.items() if keys.get("expert_count")}
        first = {
            "num_key_value_heads": _each_layer(keys, _KEY_HEADS)[0],
            "intermediate_size": _each_layer(keys, _WIDTHS)[0],
        }
        return super().values_from(keys) | experts | first

    def more_values(self, values: Values, keys: Values, shapes: Shapes) -> Values:
        kinds = [_SLIDING if slides else _FULL for slides in keys[_PATTERN]]
        full = {"head_dim": values["head_dim"], "num_key_value_heads": _each_layer(keys, _KEY_HEADS)[-1]}
        sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", DEFAULT_BASE)}
        table = shapes.get("per_layer_token_embd.weight", (values["vocab_size"],))
        return {
            "layer_types": kinds,
            "head_dim": keys["attention.key_length_swa"],
            "per_layer_config": {index: dict(full) for index, kind in enumerate(kinds) if kind == _FULL},
            "rope_parameters": {_FULL: values["rope_parameters"], _SLIDING: sliding},
            "attention_k_eq_v": f"blk.{kinds.index(_FULL)}.attn_v.weight" not in shapes,
            "num_kv_shared_layers": keys.get(_SHARED, 0),
            "use_double_wide_mlp": _each_layer(keys, _WIDTHS)[-1] != values["intermediate_size"],
            "enable_moe_block": "num_experts" in values,
            "hidden_size_per_layer_input": keys[_INPUT_WIDTH],
            "vocab_size_per_layer_input": table[0],
        }

    def is_spare(self, key: str, values: Values) -> bool:
        """The published weights have keys and values for every layer."""
        layer = re.match(r"blk\.(\d+)\.attn_(k|v|k_norm)\.", key)
        return layer is not None and int(layer[1]) >= _unshared_layers(values)


class Gemma4Unified(Gemma4):
    """The 12B, whose config has no keys for what it lacks. Its files are plain Gemma 4's."""

    model_type = "gemma4_unified_text"

    def completed(self, values: Values) -> Values:
        return super().completed(values) | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}


def _of_layer(values: Values, index: int) -> Values:
    own = {int(number): changes for number, changes in (values.get("per_layer_config") or {}).items()}
    return values | own.get(index, {})


def _unshared_layers(values: Values) -> int:
    return values["num_hidden_layers"] - values["num_kv_shared_layers"]


def _inner_width(values: Values, index: int) -> int:
    is_double = values["use_double_wide_mlp"] and index >= _unshared_layers(values)
    return values["intermediate_size"] * (2 if is_double else 1)


def _each_layer(keys: Values, key: str) -> list[int]:
    return keys[key] if isinstance(keys[key], list) else [keys[key]] * keys["block_count"]


def _check_statable(family: Gemma4, values: Values) -> None:
    kinds, unshared = values["layer_types"], _unshared_layers(values)
    if values["rope_parameters"][_SLIDING]["rope_type"] != "default":
        raise Inexpressible("rope scaling in its sliding layers")
    if unshared < len(kinds) and kinds[unshared - 2 : unshared] != [_SLIDING, _FULL]:  # llama.cpp reads those two
        raise Inexpressible(f"num_kv_shared_layers={values['num_kv_shared_layers']}")
    if values["hidden_size_per_layer_input"] and values["vocab_size_per_layer_input"] != values["vocab_size"]:
        raise Inexpressible(f"vocab_size_per_layer_input={values['vocab_size_per_layer_input']}")
    for index, kind in enumerate(kinds):
        expected = values if kind == _SLIDING else family.stated(values)
        if any(_of_layer(values, index)[name] != expected[name] for name in ("head_dim", "num_key_value_heads")):
            raise Inexpressible("its own pattern of per_layer_config")
