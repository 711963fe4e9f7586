"""Phi-3 and Phi-4: Q, K and V in one matrix, and the gate and the up projection in another."""

from lowprec.architectures.base import WINDOW_KEY, Architecture, Shapes, Values
from lowprec.architectures.rotary import ORIGINAL_CONTEXT


class Phi3(Architecture):
    title, model_type, gguf_name = "Phi-3", "phi3", "phi3"
    keys = {**Architecture.keys, **WINDOW_KEY}
    layer_modules = {**Architecture.layer_modules, "self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
    rope_types = ("default", "longrope")
    partial_rotary = ignores_window = True

    def window(self, values: Values, index: int) -> int:
        return values["sliding_window"] or 0

    def more_keys(self, values: Values) -> Values:
        """llama.cpp's own files always have both."""
        context = values["max_position_embeddings"]
        return {"attention.sliding_window": 0, "rope.scaling.original_context_length": context}

    def more_values(self, values: Values, keys: Values, shapes: Shapes) -> Values:
        return {ORIGINAL_CONTEXT: values["rope_parameters"].get(ORIGINAL_CONTEXT, values["max_position_embeddings"])}
