"""DistilBERT: BERT under other names, with no token types."""

from typing import Any, ClassVar

from lowprec.architectures.encoders.base import DropoutRates, EncoderFamily, EncoderSpec
from lowprec.architectures.encoders.bert import Bert

_EPS = 1e-12  # transformers has no key for it


class DistilBert(EncoderFamily):
    model_type, title, gguf_architecture = "distilbert", "DistilBERT", "bert"
    layer_list = "transformer.layer"
    modules: ClassVar = {name: path for name, path in Bert.modules.items() if name != "token_types"}
    layer_modules: ClassVar = {
        "attn_q": "attention.q_lin",
        "attn_k": "attention.k_lin",
        "attn_v": "attention.v_lin",
        "attn_output": "attention.out_lin",
        "attn_output_norm": "sa_layer_norm",
        "ffn_up": "ffn.lin1",
        "ffn_down": "ffn.lin2",
        "layer_output_norm": "output_layer_norm",
    }

    def spec(self, config: Any) -> EncoderSpec:
        self.expect(config, activation="gelu")
        return EncoderSpec(
            family=self.model_type,
            vocabulary=config.vocab_size,
            width=config.dim,
            heads=config.n_heads,
            inner=config.hidden_dim,
            layers=config.n_layers,
            eps=_EPS,
            max_tokens=config.max_position_embeddings,
        )

    def dropout(self, config: Any) -> DropoutRates:
        return DropoutRates(config.dropout, config.attention_dropout, output=config.dropout)
