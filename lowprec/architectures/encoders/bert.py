"""BERT, and so MiniLM, E5, BGE and most sentence embedders."""

from typing import Any, ClassVar

from lowprec.architectures.encoders.base import DropoutRates, EncoderFamily, EncoderSpec


class Bert(EncoderFamily):
    model_type, title = "bert", "BERT"
    gguf_architecture: ClassVar[str | None] = "bert"
    layer_list = "encoder.layer"
    modules: ClassVar = {
        "token_embd": "embeddings.word_embeddings",
        "position_embd": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
    }
    layer_modules: ClassVar = {
        "attn_q": "attention.self.query",
        "attn_k": "attention.self.key",
        "attn_v": "attention.self.value",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    }

    def first_position(self, config: Any) -> int:
        return 0

    def spec(self, config: Any) -> EncoderSpec:
        self.expect(config, hidden_act="gelu", is_decoder=False, position_embedding_type="absolute")
        return EncoderSpec(
            family=self.model_type,
            vocabulary=config.vocab_size,
            width=config.hidden_size,
            heads=config.num_attention_heads,
            inner=config.intermediate_size,
            layers=config.num_hidden_layers,
            eps=config.layer_norm_eps,
            max_tokens=config.max_position_embeddings - self.first_position(config),
            first_position=self.first_position(config),
            token_types=config.type_vocab_size if "token_types" in self.modules else 0,
        )

    def dropout(self, config: Any) -> DropoutRates:
        hidden = config.hidden_dropout_prob
        return DropoutRates(hidden, config.attention_probs_dropout_prob, attention_output=hidden, output=hidden)
