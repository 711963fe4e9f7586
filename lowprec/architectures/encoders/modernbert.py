"""ModernBERT: norms first, rotary embeddings, a gated feed-forward part, and local windows in most layers."""

from typing import Any, ClassVar

from lowprec.architectures.encoders.base import DropoutRates, EncoderFamily, EncoderSpec
from lowprec.errors import ConfigError


class ModernBert(EncoderFamily):
    model_type, title, gguf_architecture = "modernbert", "ModernBERT", "modern-bert"
    layer_list = "layers"
    modules: ClassVar = {
        "token_embd": "embeddings.tok_embeddings",
        "token_embd_norm": "embeddings.norm",
        "output_norm": "final_norm",
    }
    layer_modules: ClassVar = {
        "attn_norm": "attn_norm",
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.Wo",
        "ffn_norm": "mlp_norm",
        "ffn_up": "mlp.Wi",
        "ffn_down": "mlp.Wo",
    }

    def paths(self, layers: int) -> dict[str, str]:
        """The embedding's norm serves the first layer."""
        return {name: path for name, path in super().paths(layers).items() if name != "blk.0.attn_norm"}

    def spec(self, config: Any) -> EncoderSpec:
        self.expect(config, hidden_activation="gelu")
        ropes = [config.rope_parameters[kind] for kind in config.layer_types]
        if any(rope["rope_type"] != "default" for rope in ropes):
            raise ConfigError("This ModernBERT model scales its rotary embeddings, and lowprec does not. Use another.")
        window = config.local_attention // 2
        return EncoderSpec(
            family=self.model_type,
            vocabulary=config.vocab_size,
            width=config.hidden_size,
            heads=config.num_attention_heads,
            inner=int(config.intermediate_size),
            layers=config.num_hidden_layers,
            eps=config.norm_eps,
            max_tokens=config.max_position_embeddings,
            pre_norm=True,
            gated=True,
            rope_bases=tuple(float(rope["rope_theta"]) for rope in ropes),
            windows=tuple(window if kind == "sliding_attention" else None for kind in config.layer_types),
        )

    def dropout(self, config: Any) -> DropoutRates:
        attention = config.attention_dropout
        return DropoutRates(config.embedding_dropout, attention, attention_output=attention, inner=config.mlp_dropout)
