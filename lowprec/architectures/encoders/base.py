"""What an encoder computes, and where a family keeps each part. Parts go by their names in a GGUF file."""

from dataclasses import dataclass
from typing import Any, ClassVar

from lowprec.errors import ConfigError


@dataclass(frozen=True)
class EncoderSpec:
    family: str  # transformers' model_type
    vocabulary: int
    width: int
    heads: int
    inner: int  # the feed-forward width
    layers: int
    eps: float
    max_tokens: int
    first_position: int = 0  # the first token's row in the table of positions
    token_types: int = 0
    relative_buckets: int = 0  # of a position bias that all layers share
    pre_norm: bool = False
    gated: bool = False  # ffn_up gives the gate, then the values
    rope_bases: tuple[float, ...] = ()  # of each layer
    windows: tuple[int | None, ...] = ()  # of each layer: how far a token sees to either side, or None for all


@dataclass(frozen=True)
class DropoutRates:
    embedding: float = 0.0
    attention: float = 0.0  # of the softmax's weights
    attention_output: float = 0.0
    inner: float = 0.0
    output: float = 0.0


class EncoderFamily:
    model_type: ClassVar[str]
    title: ClassVar[str]
    gguf_architecture: ClassVar[str | None]  # llama.cpp's name, if it has the family
    layer_list: ClassVar[str]  # in an AutoModel
    modules: ClassVar[dict[str, str]]  # each part's path in an AutoModel
    layer_modules: ClassVar[dict[str, str]]  # and in one of its layers

    def spec(self, config: Any) -> EncoderSpec:
        """From a transformers config. It raises ConfigError for a setting that lowprec does not compute."""
        raise NotImplementedError

    def dropout(self, config: Any) -> DropoutRates:
        raise NotImplementedError

    def paths(self, layers: int) -> dict[str, str]:
        """The path of every part, by its whole name."""
        found = dict(self.modules)
        for index in range(layers):
            for name, path in self.layer_modules.items():
                found[f"blk.{index}.{name}"] = f"{self.layer_list}.{index}.{path}"
        return found

    def shapes(self, spec: EncoderSpec) -> dict[str, tuple[int, ...]]:
        """The shape of each part's weight, by its whole name. A bias has a value for each row."""
        width = spec.width
        matrices = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (width, width)) | {
            "token_embd": (spec.vocabulary, width),
            "position_embd": (spec.first_position + spec.max_tokens, width),
            "token_types": (spec.token_types, width),
            "attn_rel_b": (spec.relative_buckets, spec.heads),
            "attn_qkv": (3 * width, width),
            "ffn_up": (2 * spec.inner if spec.gated else spec.inner, width),
            "ffn_down": (width, spec.inner),
        }
        return {name: matrices.get(name.rpartition(".")[2], (width,)) for name in self.paths(spec.layers)}

    def expect(self, config: Any, **settings: object) -> None:
        """Refuse a config that gives any of these keys another value."""
        for key, expected in settings.items():
            if (value := getattr(config, key, expected)) != expected:
                raise ConfigError(
                    f"This {self.title} model has {key}={value}, and lowprec computes only {key}={expected}. "
                    "Use another encoder."
                )
