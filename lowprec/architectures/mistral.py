"""Mistral: a Llama with a sliding window, and to llama.cpp just a Llama."""

from lowprec.architectures.base import WINDOW_KEY, Architecture, Values
from lowprec.architectures.llama import Llama


class Mistral(Architecture):
    title, model_type, gguf_name = "Mistral", "mistral", "llama"
    keys = {**Architecture.keys, **WINDOW_KEY}
    rope_types = Llama.rope_types
    interleaves_rope = ignores_window = True

    def window(self, values: Values, index: int) -> int:
        return values["sliding_window"] or 0
