"""LFM2 with experts after its first few layers. A bias steers which are chosen, but not their weights."""

from lowprec.architectures.base import Shapes, Values, expert_tensors
from lowprec.architectures.lfm2 import Lfm2
from lowprec.architectures.spec import Experts, FeedForwardPart

_DENSE_LAYERS, _GATING, _SIGMOID = "leading_dense_block_count", "expert_gating_func", 2


class Lfm2Moe(Lfm2):
    title, model_type, gguf_name = "LFM2-MoE", "lfm2_moe", "lfm2moe"
    keys = {
        **Lfm2.keys,
        "num_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
    }
    layer_modules = {**Lfm2.layer_modules, "feed_forward.gate": "ffn_gate_inp"}
    layer_tensors = {**expert_tensors("feed_forward.experts"), "feed_forward.expert_bias": "exp_probs_b.bias"}

    def feed_forward(self, values: Values, index: int) -> FeedForwardPart:
        if index < values["num_dense_layers"]:
            return super().feed_forward(values, index)
        count, used, scale = values["num_experts"], values["num_experts_per_tok"], values["routed_scaling_factor"]
        return Experts(count, used, "silu", sigmoid=True, normalized=values["norm_topk_prob"], scale=scale)

    def fixed(self, values: Values) -> Values:
        return super().fixed(values) | {"use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0}

    def more_keys(self, values: Values) -> Values:
        return super().more_keys(values) | {_DENSE_LAYERS: values["num_dense_layers"], _GATING: _SIGMOID}

    def claims(self, keys: Values) -> bool:
        return super().claims(keys) and keys.get(_GATING) == _SIGMOID and keys.get("expert_weights_scale", 1) in (0, 1)

    def more_values(self, values: Values, keys: Values, shapes: Shapes) -> Values:
        return {"num_dense_layers": keys.get(_DENSE_LAYERS, 0)}
