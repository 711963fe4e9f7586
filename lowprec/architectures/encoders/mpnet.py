"""MPNet: RoBERTa with no token types, and with T5's relative position bias. llama.cpp does not have it."""

import dataclasses
from typing import Any, ClassVar

from lowprec.architectures.encoders.base import EncoderSpec
from lowprec.architectures.encoders.bert import Bert

_BUCKETS, _PADDING = 32, 1  # transformers uses these, whatever the config says


class MPNet(Bert):
    model_type, title, gguf_architecture = "mpnet", "MPNet", None
    modules: ClassVar = {name: path for name, path in Bert.modules.items() if name != "token_types"} | {
        "attn_rel_b": "encoder.relative_attention_bias"
    }
    layer_modules: ClassVar = Bert.layer_modules | {
        "attn_q": "attention.attn.q",
        "attn_k": "attention.attn.k",
        "attn_v": "attention.attn.v",
        "attn_output": "attention.attn.o",
        "attn_output_norm": "attention.LayerNorm",
    }

    def first_position(self, config: Any) -> int:
        return _PADDING + 1

    def spec(self, config: Any) -> EncoderSpec:
        self.expect(config, relative_attention_num_buckets=_BUCKETS)
        return dataclasses.replace(super().spec(config), relative_buckets=_BUCKETS)
