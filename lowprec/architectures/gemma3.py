"""Gemma 3's text model: norms on Q and K, and five sliding layers, with a rotary of their own, to each full one."""

from lowprec.architectures.base import QK_NORMS, Inexpressible, Shapes, Values
from lowprec.architectures.gemma2 import Gemma
from lowprec.architectures.rotary import DEFAULT_BASE, Rotary

_SLIDING_BASE = "rope.freq_base_swa"


class Gemma3(Gemma):
    title, model_type, gguf_name = "Gemma 3", "gemma3_text", "gemma3"
    layer_modules = {**Gemma.layer_modules, **QK_NORMS}
    rope_types = ("default", "linear")
    period, layers_of_27b = 6, 62

    def rotary(self, values: Values, index: int) -> Rotary:
        if cap := values["attn_logit_softcapping"]:
            raise Inexpressible(f"attn_logit_softcapping={cap}")
        return self.rotary_from(values["rope_parameters"][values["layer_types"][index]], values)

    def fixed(self, values: Values) -> Values:
        return super().fixed(values) | {"attn_logit_softcapping": None}

    def stated(self, values: Values) -> Values:
        return values | {"rope_parameters": values["rope_parameters"]["full_attention"]}

    def more_keys(self, values: Values) -> Values:
        sliding = values["rope_parameters"]["sliding_attention"]
        if sliding["rope_type"] != "default":
            raise Inexpressible("rope scaling in its sliding layers")
        return {_SLIDING_BASE: float(sliding["rope_theta"])}

    def more_values(self, values: Values, keys: Values, shapes: Shapes) -> Values:
        sliding = {"rope_type": "default", "rope_theta": keys.get(_SLIDING_BASE, DEFAULT_BASE)}
        return {"rope_parameters": {"full_attention": values["rope_parameters"], "sliding_attention": sliding}}
