"""Liquid's LFM2: short gated convolutions in most layers, and attention in the rest."""

from lowprec.architectures.base import Architecture, Inexpressible, Values
from lowprec.architectures.spec import Convolution, FeedForward, FeedForwardPart, Mixer

_KEY_HEADS = "attention.head_count_kv"  # for each layer, with 0 for a convolution


class Lfm2(Architecture):
    title, model_type, gguf_name = "LFM2", "lfm2", "lfm2"
    keys = {
        **{name: key for name, key in Architecture.keys.items() if name not in ("num_key_value_heads", "rms_norm_eps")},
        "norm_eps": "attention.layer_norm_rms_epsilon",
        "conv_L_cache": "shortconv.l_cache",
    }
    eps_key = "norm_eps"
    modules = {"model.embed_tokens": "token_embd", "model.embedding_norm": "output_norm", "lm_head": "output"}
    layer_modules = {
        **Architecture.layer_modules,
        "operator_norm": "attn_norm",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "self_attn.out_proj": "attn_output",
        "conv.in_proj": "shortconv.in_proj",
        "conv.conv": "shortconv.conv",
        "conv.out_proj": "shortconv.out_proj",
        "ffn_norm": "ffn_norm",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
    }
    renamed = {"output_norm": "token_embd_norm"}

    def completed(self, values: Values) -> Values:
        """With the feed-forward width that the model really has."""
        width = values["intermediate_size"]
        if values.get("block_auto_adjust_ff_dim"):
            width = int(2 * width / 3)
            if values["block_ffn_dim_multiplier"] is not None:
                width = int(values["block_ffn_dim_multiplier"] * width)
                width += -width % values["block_multiple_of"]
        return super().completed(values) | {"intermediate_size": width, "block_auto_adjust_ff_dim": False}

    def mixer(self, values: Values, index: int) -> Mixer:
        if values["conv_bias"]:
            raise Inexpressible("conv_bias=True")
        return Convolution() if values["layer_types"][index] == "conv" else self.attention(values, index)

    def feed_forward(self, values: Values, index: int) -> FeedForwardPart:
        return FeedForward(values["intermediate_size"], "silu")

    def fixed(self, values: Values) -> Values:
        return {"conv_bias": False, "head_dim": values["hidden_size"] // values["num_attention_heads"]}

    def more_keys(self, values: Values) -> Values:
        return {_KEY_HEADS: [0 if kind == "conv" else values["num_key_value_heads"] for kind in values["layer_types"]]}

    def claims(self, keys: Values) -> bool:
        return super().claims(keys) and not keys.get("attention.sliding_window")

    def values_from(self, keys: Values) -> Values:
        kinds = ["full_attention" if heads else "conv" for heads in keys[_KEY_HEADS]]
        return super().values_from(keys) | {"num_key_value_heads": max(keys[_KEY_HEADS]), "layer_types": kinds}
