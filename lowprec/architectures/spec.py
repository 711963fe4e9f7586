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
    gated: bool = False  # each head's rows of Q are followed by as many, whose sigmoid multiplies its result
    normed_values: bool = False  # by an RMS norm with no gain
    values_are_keys: bool = False  # as they are before their norm
    keys_from: int | None = None  # an earlier layer, whose keys and values this one reads in place of its own


@dataclass(frozen=True)
class Convolution:
    """`c * convolve(b * x)` on three projections of the input. Its state is the last few values of `b * x`."""


@dataclass(frozen=True)
class DeltaRule:
    """Linear attention after a convolution. Its state is a matrix for each value head, which cannot be rewound."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int


@dataclass(frozen=True)
class FeedForward:
    width: int
    activation: str  # "silu", or "gelu" in its tanh form
    gated: bool = True


@dataclass(frozen=True)
class Experts:
    """Each token takes the weighted sum of a few of `count` gated feed-forward parts."""

    count: int
    used: int
    activation: str
    sigmoid: bool = False  # of the router's scores, in place of their softmax
    normalized: bool = True  # a token's weights sum to 1
    scale: float = 1.0  # of the weights
    shared: FeedForward | None = None  # one more for every token, behind a sigmoid gate


@dataclass(frozen=True)
class DenseAndExperts:
    """The sum of both, each between norms of its own. The router has a third."""

    dense: FeedForward
    experts: Experts


Mixer = Attention | Convolution | DeltaRule
FeedForwardPart = FeedForward | Experts | DenseAndExperts


@dataclass(frozen=True)
class Layer:
    """Each part reads the hidden state through a norm, and adds its result to it."""

    mixer: Mixer  # lets tokens see each other
    feed_forward: FeedForwardPart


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
    layer_input_width: int = 0  # of a second embedding for each layer, which a third part of that layer mixes in

    @property
    def layer_kinds(self) -> set[type]:
        return {type(part) for layer in self.layers for part in (layer.mixer, layer.feed_forward)}

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def rotaries(self) -> list[Rotary]:
        """The distinct ones, in order of first use."""
        return list(dict.fromkeys(mixer.rotary for mixer in self.attentions if mixer.rotary))

    @property
    def is_recurrent(self) -> bool:
        return len(self.attentions) < len(self.layers)

    @property
    def has_experts(self) -> bool:
        return not all(isinstance(layer.feed_forward, FeedForward) for layer in self.layers)

    @property
    def remembering_layers(self) -> int:
        """How many layers a token must pass, if its logits are not wanted. The rest only read earlier ones' keys."""
        reads_only = [isinstance(layer.mixer, Attention) and layer.mixer.keys_from is not None for layer in self.layers]
        return 1 + max(index for index, reads in enumerate(reads_only) if not reads)

    @property
    def longrope_threshold(self) -> int | None:
        return next((rotary.switch for rotary in self.rotaries if rotary.switch), None)
