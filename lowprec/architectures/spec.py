"""What a model computes, as plain data. Its tensors go by GGUF's names, which say what each is for in any family."""

from dataclasses import dataclass

from lowprec.architectures.rotary import Rotary


@dataclass(frozen=True)
class Attention:
    """Causal attention. Its state is a key and a value for each position, so it can be cut back to any length."""

    heads: int
    key_heads: int
    head_width: int
    scale: float  # of the scores
    rotary: Rotary | None
    cap: float = 0.0  # a soft cap on the scores; 0 is none
    window: int = 0  # the positions that a token sees; 0 is all


@dataclass(frozen=True)
class FeedForward:
    width: int
    activation: str  # "silu", or "gelu" in its tanh form
    gated: bool = True


@dataclass(frozen=True)
class Layer:
    """Each part reads the hidden state through a norm, and adds its result to it."""

    mixer: Attention  # lets tokens see each other
    feed_forward: FeedForward


@dataclass(frozen=True)
class ModelSpec:
    width: int
    context: int
    norm_eps: float
    layers: tuple[Layer, ...]
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each part adds to the hidden state
    logit_scale: float = 1.0
    logit_cap: float = 0.0

    @property
    def layer_kinds(self) -> set[type]:
        return {type(part) for layer in self.layers for part in (layer.mixer, layer.feed_forward)}

    @property
    def rotaries(self) -> list[Rotary]:
        """The distinct ones, in order of first use."""
        return list(dict.fromkeys(layer.mixer.rotary for layer in self.layers if layer.mixer.rotary))

    @property
    def rotary_switch(self) -> int | None:
        return next((rotary.switch for rotary in self.rotaries if rotary.switch), None)
