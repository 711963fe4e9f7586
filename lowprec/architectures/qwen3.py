"""Qwen3: a norm on each head of Q and K, in place of Qwen2's biases."""

from lowprec.architectures.base import QK_NORMS, Values
from lowprec.architectures.qwen2 import Qwen2


class Qwen3(Qwen2):
    title, model_type, gguf_name = "Qwen3", "qwen3", "qwen3"
    layer_modules = {**Qwen2.layer_modules, **QK_NORMS}

    def fixed(self, values: Values) -> Values:
        return super().fixed(values) | {"attention_bias": False}
