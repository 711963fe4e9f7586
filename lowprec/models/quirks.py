"""What must be known of some model families, whether or not they have a row in the table of architectures."""

import re
from typing import Any

from torch import nn

_DELICATE = re.compile(r"\.(router\.proj|shared_expert_gate|in_proj_[ab]|per_layer_model_projection)$")
# Causal LMs that hold vision or audio themselves, and not in a wrapper. Text never reaches these parts.
OTHER_PARTS = {
    "git": ("git.image_encoder", "git.visual_projection"),
    "phi4_multimodal": ("model.embed_tokens_extend.image_embed", "model.embed_tokens_extend.audio_embed"),
}
NEVER_TEXT_ALONE = ("voxtral_realtime",)  # wrappers whose language model cannot run without its other input


def is_delicate(module: str) -> bool:
    """Whether a linear layer is one of the small ones that steer the rest, as a router does. Those are not rounded."""
    return bool(_DELICATE.search(module))


def token_tables(model: Any) -> list[nn.Module]:
    """The embeddings that a token's id indexes."""
    second = getattr(model.base_model, "embed_tokens_per_layer", None)
    return [model.get_input_embeddings(), *([second] if second is not None else [])]
