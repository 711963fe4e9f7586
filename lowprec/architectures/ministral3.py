"""Ministral 3's text model: Mistral with YaRN, and queries that grow with each multiple of the original context."""

from dataclasses import replace

from lowprec.architectures.base import Architecture, Inexpressible, Shapes, Values
from lowprec.architectures.rotary import ORIGINAL_CONTEXT, Rotary

_GROWTH, _GROWTH_KEY = "llama_4_scaling_beta", "attention.temperature_scale"
_DAMPING, _DAMPING_KEY = "mscale_all_dim", "rope.scaling.yarn_log_multiplier"  # of YaRN's longer vectors


class Ministral3(Architecture):
    title, model_type, gguf_name = "Ministral 3", "ministral3", "mistral3"
    interleaves_rope = True

    def window(self, values: Values, index: int) -> int:
        return values["sliding_window"] or 0

    def rotary(self, values: Values, index: int) -> Rotary:
        rope = values["rope_parameters"]
        return replace(self.rotary_from(rope, values), growth=rope[_GROWTH], period=rope[ORIGINAL_CONTEXT])

    def fixed(self, values: Values) -> Values:
        return super().fixed(values) | {"sliding_window": None}

    def stated(self, values: Values) -> Values:
        return values | {"rope_parameters": values["rope_parameters"] | {_DAMPING: None}}

    def more_keys(self, values: Values) -> Values:
        rope = values["rope_parameters"]
        keys = {_GROWTH_KEY: float(rope[_GROWTH]), "rope.scaling.original_context_length": rope[ORIGINAL_CONTEXT]}
        if not (rope.get("mscale") and rope.get(_DAMPING)):
            return keys
        if rope["mscale"] != 1:
            raise Inexpressible("yarn rope scaling with its own mscale")
        return keys | {_DAMPING_KEY: float(rope[_DAMPING])}

    def more_values(self, values: Values, keys: Values, shapes: Shapes) -> Values:
        original = keys.get("rope.scaling.original_context_length") or values["max_position_embeddings"]
        rope = values["rope_parameters"] | {_GROWTH: keys.get(_GROWTH_KEY, 0.0), ORIGINAL_CONTEXT: original}
        if keys.get(_DAMPING_KEY):
            rope |= {"mscale": 1.0, _DAMPING: keys[_DAMPING_KEY]}
        return {"rope_parameters": rope}
