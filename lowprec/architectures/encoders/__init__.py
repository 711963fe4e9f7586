"""The table of encoder families."""

from lowprec.architectures.encoders.base import EncoderFamily
from lowprec.architectures.encoders.bert import Bert
from lowprec.architectures.encoders.distilbert import DistilBert
from lowprec.architectures.encoders.modernbert import ModernBert
from lowprec.architectures.encoders.mpnet import MPNet
from lowprec.architectures.encoders.roberta import Roberta
from lowprec.architectures.encoders.xlm_roberta import XlmRoberta
from lowprec.errors import ConfigError

ENCODERS: dict[str, EncoderFamily] = {
    family.model_type: family for family in (Bert(), DistilBert(), Roberta(), XlmRoberta(), MPNet(), ModernBert())
}


def encoder_family(model_type: str) -> EncoderFamily:
    if model_type not in ENCODERS:
        known = ", ".join(family.title for family in ENCODERS.values())
        raise ConfigError(f"lowprec has no encoder of the type {model_type}. Use one of: {known}.")
    return ENCODERS[model_type]
