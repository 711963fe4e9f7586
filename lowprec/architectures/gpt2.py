"""GPT-2: learned positions, layer norms, and a feed-forward part with no gate."""

from lowprec.architectures.base import Architecture, Inexpressible, Values, activation
from lowprec.architectures.spec import Attention, FeedForward, Layer, ModelSpec


class Gpt2(Architecture):
    title, model_type, gguf_name = "GPT-2", "gpt2", "gpt2"
    keys = {
        "n_positions": "context_length",
        "n_embd": "embedding_length",
        "n_layer": "block_count",
        "n_inner": "feed_forward_length",
        "n_head": "attention.head_count",
        "layer_norm_epsilon": "attention.layer_norm_epsilon",
    }
    modules = {
        "transformer.wte": "token_embd",
        "transformer.wpe": "position_embd",
        "transformer.ln_f": "output_norm",
        "lm_head": "output",
    }
    layers_path = "transformer.h"
    layer_modules = {
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    }
    rope_types = ()

    def completed(self, values: Values) -> Values:
        return values | {"n_inner": values["n_inner"] or 4 * values["n_embd"]}

    def spec(self, values: Values) -> ModelSpec:
        if changed := [key for key, value in self.fixed(values).items() if values[key] != value]:
            raise Inexpressible(f"{changed[0]}={values[changed[0]]}")
        heads, width = values["n_head"], values["n_embd"] // values["n_head"]
        layer = Layer(
            Attention(heads, heads, width, width**-0.5, rotary=None),
            FeedForward(values["n_inner"], activation(values, "activation_function"), gated=False),
        )
        layers = (layer,) * values["n_layer"]
        return ModelSpec(values["n_embd"], values["n_positions"], values["layer_norm_epsilon"], layers)

    def fixed(self, values: Values) -> Values:
        return {
            "activation_function": "gelu_new",
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
        }
