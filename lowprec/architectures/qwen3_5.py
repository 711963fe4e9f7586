"""Qwen3.5's text model: the gated delta rule in three layers of four, and gated attention in the fourth."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from lowprec.architectures.base import QK_NORMS, Architecture, Inexpressible, Shapes, Values, activation
from lowprec.architectures.spec import DeltaRule, Mixer
from lowprec.formats import Format

_INTERVAL = "full_attention_interval"
_GUESSING_LAYERS = "nextn_predict_layers"  # after the model's own, and counted with them


class Qwen35(Architecture):
    title, model_type, gguf_name = "Qwen3.5", "qwen3_5_text", "qwen35"
    keys = {
        **Architecture.keys,
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
    }
    layer_modules = {
        **Architecture.layer_modules,
        **QK_NORMS,
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    }
    layer_tensors = {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"}
    renamed = {"ffn_norm": "post_attention_norm"}
    partial_rotary = True
    norm_offset = 1.0

    def mixer(self, values: Values, index: int) -> Mixer:
        if values["layer_types"][index] != "linear_attention":
            return replace(self.attention(values, index), gated=True)
        if activation(values, "hidden_act") != "silu":
            raise Inexpressible(f"hidden_act={values['hidden_act']}")
        return _delta_rule(values)

    def fixed(self, values: Values) -> Values:
        own = {"attention_bias": False, "linear_value_head_dim": values["linear_key_head_dim"]}
        return super().fixed(values) | own

    def more_keys(self, values: Values) -> Values:
        kinds, rule = values["layer_types"], _delta_rule(values)
        interval = [*kinds, "full_attention"].index("full_attention") + 1
        if kinds != _layer_types(len(kinds), interval):
            raise Inexpressible("its own pattern of layer_types")
        if rule.value_heads != rule.key_heads and rule.value_width % Format.block:  # they move as whole blocks
            raise Inexpressible(f"linear_value_head_dim={rule.value_width}")
        # Pairs take turns to follow time, height and width, which in a text are all its position.
        pairs = self.rotary_from(values["rope_parameters"], values).rotary_dim // 2
        sections = [len(range(axis, pairs, 3)) for axis in range(3)]
        inner = rule.value_heads * rule.value_width
        return {_INTERVAL: interval, "ssm.inner_size": inner, "rope.dimension_sections": [*sections, 0]}

    def values_from(self, keys: Values) -> Values:
        return super().values_from(keys) | {"num_hidden_layers": keys["block_count"] - keys.get(_GUESSING_LAYERS, 0)}

    def more_values(self, values: Values, keys: Values, shapes: Shapes) -> Values:
        kinds = [
            "linear_attention" if f"blk.{index}.ssm_a" in shapes else "full_attention"
            for index in range(values["num_hidden_layers"])
        ]
        sections = {"mrope_section": keys["rope.dimension_sections"][:3], "mrope_interleaved": True}
        rope = {"partial_rotary_factor": 1.0} | values["rope_parameters"] | sections
        return {"layer_types": kinds, "rope_parameters": rope}

    def is_spare(self, key: str, values: Values) -> bool:
        layer = re.match(r"blk\.(\d+)\.", key)
        return layer is not None and int(layer[1]) >= values["num_hidden_layers"]

    def as_used(self, key: str, tensor: Tensor, *, back: bool = False) -> Tensor:
        if key.endswith(".ssm_a"):
            return (-tensor.float()).log() if back else -tensor.float().exp()
        return tensor if ".ssm_norm." in key else super().as_used(key, tensor, back=back)

    def columns_moved(self, key: str, values: Values) -> int:
        rule = _delta_rule(values)
        return rule.value_width if ".ssm_out." in key and rule.value_heads != rule.key_heads else 0

    def in_file_order(self, key: str, rows: Tensor, values: Values, *, back: bool = False) -> Tensor:
        """A key head's value heads are neighbours in transformers. llama.cpp takes one of each key head in turn."""
        rule, module = _delta_rule(values), key.split(".")[2] if key.startswith("blk.") else ""
        if rule.value_heads == rule.key_heads:
            return rows
        groups = (-1, rule.key_heads) if back else (rule.key_heads, -1)
        order = torch.arange(rule.value_heads, device=rows.device).view(groups).T.flatten()

        def reordered(heads: Tensor, axis: int = 0) -> Tensor:
            return heads.unflatten(axis, (rule.value_heads, -1)).index_select(axis, order).flatten(axis, axis + 1)

        if module in ("attn_qkv", "ssm_conv1d"):
            values_at = 2 * rule.key_heads * rule.key_width
            return torch.cat([rows[:values_at], reordered(rows[values_at:])])
        if module in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
            return reordered(rows)
        return reordered(rows, axis=1) if module == "ssm_out" else rows


def _delta_rule(values: Values) -> DeltaRule:
    heads = values["linear_num_key_heads"], values["linear_num_value_heads"]
    return DeltaRule(*heads, values["linear_key_head_dim"], values["linear_value_head_dim"])


def _layer_types(count: int, interval: int) -> list[str]:
    return ["linear_attention" if number % interval else "full_attention" for number in range(1, count + 1)]
