"""IBM's Granite: Llama with multipliers on the embedding, the attention scores, the residuals and the logits."""

from dataclasses import replace

from lowprec.architectures.base import Architecture, Shapes, Values, biases_present
from lowprec.architectures.spec import Attention, ModelSpec


class Granite(Architecture):
    title, model_type, gguf_name = "Granite", "granite", "granite"
    keys = {
        **Architecture.keys,
        "embedding_multiplier": "embedding_scale",
        "attention_multiplier": "attention.scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    }
    defaults = {"embedding_multiplier": 1.0, "residual_multiplier": 1.0}
    rope_types = ("default", "linear", "yarn", "llama3", "longrope")
    interleaves_rope = True

    def spec(self, values: Values) -> ModelSpec:
        return replace(
            super().spec(values),
            embedding_scale=values["embedding_multiplier"],
            residual_scale=values["residual_multiplier"],
            logit_scale=1 / values["logits_scaling"],
        )

    def attention(self, values: Values, index: int) -> Attention:
        return replace(super().attention(values, index), scale=values["attention_multiplier"])

    def claims(self, keys: Values) -> bool:
        return super().claims(keys) and keys.get("rope.scaling.finetuned", True)  # false turns the rotary off

    def more_values(self, values: Values, keys: Values, shapes: Shapes) -> Values:
        scale = values["attention_multiplier"] or values["head_dim"] ** -0.5
        return {"attention_multiplier": scale, **biases_present(shapes)}
