"""SmolLM3: Llama with no rotary in every fourth layer."""

from lowprec.architectures.base import Architecture, Values, full_attention_only, window_by_type
from lowprec.architectures.rotary import Rotary

_PERIOD = 4  # llama.cpp's, whatever the model's config said


class SmolLM3(Architecture):
    title, model_type, gguf_name = "SmolLM3", "smollm3", "smollm3"
    interleaves_rope = True

    def window(self, values: Values, index: int) -> int:
        return window_by_type(values, index)

    def rotary(self, values: Values, index: int) -> Rotary | None:
        turns = values["no_rope_layers"][index]  # despite its name, 1 where there is a rotary
        return super().rotary(values, index) if turns else None

    def fixed(self, values: Values) -> Values:
        has_rope = [int((index + 1) % _PERIOD != 0) for index in range(values["num_hidden_layers"])]
        own = {"no_rope_layers": has_rope, "attention_bias": False, "mlp_bias": False}
        return super().fixed(values) | full_attention_only(values) | own
