"""Llama 1 to 3, and the many models of their shape, such as SmolLM2."""

from lowprec.architectures.base import Architecture, Shapes, Values, biases_present


class Llama(Architecture):
    title, model_type, gguf_name = "Llama", "llama", "llama"
    rope_types = ("default", "linear", "yarn", "llama3", "longrope")
    interleaves_rope = True

    def claims(self, keys: Values) -> bool:
        return super().claims(keys) and not keys.get("attention.sliding_window")

    def more_values(self, values: Values, keys: Values, shapes: Shapes) -> Values:
        return biases_present(shapes)
