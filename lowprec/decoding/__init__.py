"""Generate text from a causal language model."""

from lowprec.decoding.backends.choice import load_for_decoding
from lowprec.decoding.chat import Chat
from lowprec.decoding.decoder import Decoder, check_prompt, stream
from lowprec.decoding.sampling import Sampling

__all__ = ["Chat", "Decoder", "Sampling", "check_prompt", "load_for_decoding", "stream"]
