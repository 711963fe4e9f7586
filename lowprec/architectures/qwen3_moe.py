"""Qwen3 with experts in every layer."""

from lowprec.architectures.base import Values, activation, expert_tensors
from lowprec.architectures.qwen3 import Qwen3
from lowprec.architectures.spec import Experts, FeedForwardPart


class Qwen3Moe(Qwen3):
    title, model_type, gguf_name = "Qwen3-MoE", "qwen3_moe", "qwen3moe"
    keys = {
        **Qwen3.keys,
        "num_local_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
    }
    layer_modules = {**Qwen3.layer_modules, "mlp.gate": "ffn_gate_inp"}
    layer_tensors = expert_tensors("mlp.experts")

    def window(self, values: Values, index: int) -> int:
        return values["sliding_window"] or 0

    def feed_forward(self, values: Values, index: int) -> FeedForwardPart:
        if index in values["mlp_only_layers"] or (index + 1) % values["decoder_sparse_step"]:
            return super().feed_forward(values, index)
        count, used = values["num_local_experts"], values["num_experts_per_tok"]
        return Experts(count, used, activation(values, "hidden_act"), normalized=values["norm_topk_prob"])

    def fixed(self, values: Values) -> Values:
        all_sparse = {"mlp_only_layers": [], "decoder_sparse_step": 1}
        return {
            "hidden_act": "silu",
            "attention_bias": False,
            "sliding_window": None,
            "norm_topk_prob": True,
        } | all_sparse
