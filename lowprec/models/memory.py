"""What a model's layers hold for each token. Every recipe's estimate of its memory is made of these terms."""

from dataclasses import dataclass
from typing import Any

PROCESS_BYTES = 500_000_000  # Python with torch, transformers and a tokenizer
_BYTES_A_CAPPED_SCORE = 12  # three fp32 values: after the cap, the softmax and the mask
_USUAL_EXPANSION = 4  # of a feed-forward layer whose config does not give its width
_WORKING_WIDTHS = 16  # what one layer holds of a token while it runs without gradients, in model widths


@dataclass(frozen=True)
class LayerSize:
    """Numbers of values for one token."""

    width: int
    queries: int  # of all heads together
    keys: int
    inner: int  # of the feed-forward layer, or of the experts that a token goes through
    capped_heads: int = 0  # whose scores have a soft cap

    @classmethod
    def of(cls, config: Any) -> "LayerSize":
        width, heads = _number(config, "hidden_size"), _number(config, "num_attention_heads") or 1
        head = _number(config, "head_dim") or width // heads
        inner = _number(config, "moe_intermediate_size", "intermediate_size", "hidden_dim") or _USUAL_EXPANSION * width
        experts = _number(config, "num_experts_per_tok", "top_k_experts") or 1
        keys = (_number(config, "num_key_value_heads") or heads) * head
        capped_heads = heads if _number(config, "attn_logit_softcapping") else 0
        return cls(width, heads * head, keys, inner * experts, capped_heads)

    def score_bytes(self, tokens: int, longest_example: int) -> int:
        """What a GPU keeps of a pass's attention scores. None of its fused kernels has a soft cap."""
        return _BYTES_A_CAPPED_SCORE * self.capped_heads * tokens * longest_example

    def kept_for_backward(self, fused: bool) -> int:
        """Unless norms and activations are `fused`, as in our kernels, their results are kept too."""
        around_norms = 4 * self.width  # each of two norms' input and output
        attention = 2 * (self.queries + self.keys)  # queries and their output, keys and values
        feed_forward = 3 * self.inner  # gate, up and their product
        return around_norms + attention + feed_forward + (0 if fused else around_norms + self.inner)


class ModelSize:
    """Layers may differ: Gemma 4's global ones have wider heads than its sliding ones."""

    def __init__(self, config: Any) -> None:
        text = config.get_text_config()
        if getattr(text, "is_heterogeneous", False):
            self.layers = [LayerSize.of(layer) for layer in text.per_layer_config]
        else:
            self.layers = [LayerSize.of(text)] * (_number(text, "num_hidden_layers") or 1)
        self.width = max(layer.width for layer in self.layers)
        self.inner = max(layer.inner for layer in self.layers)

    @property
    def kept_for_decoding(self) -> int:
        """The cache of keys and values, and one layer's work."""
        return sum(2 * layer.keys for layer in self.layers) + _WORKING_WIDTHS * self.width

    def kept_for_backward(self, fused: bool) -> int:
        return sum(layer.kept_for_backward(fused) for layer in self.layers)


def _number(config: Any, *names: str) -> int:
    """The first of these settings that the config has, or 0. Of a list with one for each layer, the largest."""
    value = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    return max(value) if isinstance(value, list | tuple) else value
