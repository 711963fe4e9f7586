"""Qwen3.5 with experts in every layer, and one that every token uses."""

from lowprec.architectures.base import Values, activation, expert_tensors
from lowprec.architectures.qwen3_5 import Qwen35
from lowprec.architectures.spec import Experts, FeedForward


class Qwen35Moe(Qwen35):
    title, model_type, gguf_name = "Qwen3.5-MoE", "qwen3_5_moe_text", "qwen35moe"
    keys = {
        **{name: key for name, key in Qwen35.keys.items() if name != "intermediate_size"},
        "num_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
        "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    }
    layer_modules = {
        **Qwen35.layer_modules,
        "mlp.gate": "ffn_gate_inp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
    }
    layer_tensors = {**Qwen35.layer_tensors, **expert_tensors("mlp.experts")}

    def feed_forward(self, values: Values, index: int) -> Experts:
        function = activation(values, "hidden_act")
        shared = FeedForward(values["shared_expert_intermediate_size"], function)
        return Experts(values["num_experts"], values["num_experts_per_tok"], function, shared=shared)
