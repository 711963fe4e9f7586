"""Qwen2 and 2.5: biases on Q, K and V."""

from lowprec.architectures.base import Architecture, Values, full_attention_only, window_by_type


class Qwen2(Architecture):
    title, model_type, gguf_name = "Qwen2", "qwen2", "qwen2"

    def window(self, values: Values, index: int) -> int:
        return window_by_type(values, index)

    def fixed(self, values: Values) -> Values:
        return super().fixed(values) | full_attention_only(values)
