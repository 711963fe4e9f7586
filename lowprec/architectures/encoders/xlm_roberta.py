"""XLM-R, which differs from RoBERTa only in its tokenizer."""

from lowprec.architectures.encoders.roberta import Roberta


class XlmRoberta(Roberta):
    model_type, title = "xlm-roberta", "XLM-R"
