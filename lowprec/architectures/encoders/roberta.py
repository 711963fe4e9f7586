"""RoBERTa: BERT, with positions counted from after the padding token's id."""

from typing import Any

from lowprec.architectures.encoders.bert import Bert


class Roberta(Bert):
    model_type, title = "roberta", "RoBERTa"

    def first_position(self, config: Any) -> int:
        return config.pad_token_id + 1
