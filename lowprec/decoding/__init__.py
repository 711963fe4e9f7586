"""Generate text from a causal language model."""

from lowprec.decoding.answers import Answer, AnswerForm
from lowprec.decoding.chat import Chat
from lowprec.decoding.decoder import Decoder, stream
from lowprec.decoding.generation import Generation
from lowprec.decoding.request import check_prompt
from lowprec.decoding.sampling import Sampling

__all__ = [
    "Answer",
    "AnswerForm",
    "Chat",
    "Decoder",
    "Generation",
    "Sampling",
    "check_prompt",
    "stream",
]
