"""Generate text from a causal language model."""

from lowprec.decoding.chat import Chat
from lowprec.decoding.decoder import Decoder, stream
from lowprec.decoding.request import check_prompt
from lowprec.decoding.sampling import Sampling

__all__ = ["Chat", "Decoder", "Sampling", "check_prompt", "stream"]
