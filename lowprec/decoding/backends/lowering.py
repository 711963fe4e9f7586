"""Turn a ModelSpec and its tensors into programs for the CPU decoder."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowprec.architectures.spec import Attention, FeedForward, ModelSpec
from lowprec.kernels.cpu.library import Library
from lowprec.kernels.panels import Panels
from lowprec.kernels.program import Program
from lowprec.models.weights import WeightsByRole
from lowprec.quant import Blocks


class Lowered:
    """`body` leaves each token's state in its columns `hidden`; `head` turns the same columns into its `logits`.

    The caller puts each token's rotary angles in the columns `angles`. A norm or bias is applied if its tensor exists.
    """

    def __init__(self, spec: ModelSpec, weights: WeightsByRole, library: Library, dtype: torch.dtype) -> None:
        self._spec, self._weights, self._dtype = spec, weights, dtype
        self._unused = set(weights.keys)
        self._shared: dict[tuple[str, int], range] = {}
        self.body, self.head = Program(library), Program(library)
        self.hidden = self.body.columns(spec.width)
        self.angles = self.body.columns(sum(rotary.turned for rotary in spec.rotaries))

        embedding = self._pack([self._matrix("token_embd")])
        self.body.lookup(embedding, self.hidden, spec.embedding_scale)
        if self._has("position_embd"):
            self.body.lookup(self._pack([self._matrix("position_embd")]), self.hidden, by_position=True)
        for index, layer in enumerate(spec.layers):
            _lowering_of(layer.mixer, MIXERS)(self, f"blk.{index}.", layer.mixer)
            _lowering_of(layer.feed_forward, FEED_FORWARDS)(self, f"blk.{index}.", layer.feed_forward)

        self.head.columns(spec.width)
        self._norm(self.head, "output_norm", self.hidden, self.hidden)
        output = self._pack([self._matrix("output")]) if self._has("output") else embedding
        self.logits = self.head.columns(output.rows)
        self.head.project(self.hidden, self.logits, output, scale=spec.logit_scale)
        if self._unused:
            raise ValueError(f"The CPU decoder has no use for the tensor {min(self._unused)}")
        del self._weights

    def _has(self, module: str) -> bool:
        return f"{module}.weight" in self._weights.keys

    def _take(self, key: str) -> Any:
        self._unused.discard(key)
        return self._weights.read(key)

    def _bias(self, module: str) -> Tensor | None:
        return self._take(f"{module}.bias") if f"{module}.bias" in self._weights.keys else None

    def _matrix(self, module: str) -> Tensor | Blocks:
        weight = self._take(f"{module}.weight")
        return weight if isinstance(weight, Blocks) else weight.to(self._dtype)

    def _pack(self, weights: Sequence[Tensor | Blocks]) -> Panels:
        """Matrices of one format, one above the other."""
        parts = [weight.data for weight in weights]
        return Panels.pack(self.body.library, torch.cat(parts) if len(parts) > 1 else parts[0], _format(weights[0]))

    def _columns(self, use: str, width: int) -> range:
        """Every layer works in the same columns."""
        if (use, width) not in self._shared:
            self._shared[use, width] = self.body.columns(width)
        return self._shared[use, width]

    def _norm(self, program: Program, module: str, x: range, out: range, add: bool = False) -> range:
        gain = self._take(f"{module}.weight").float()
        program.norm(
            x, out, gain * self._spec.residual_scale if add else gain, self._spec.norm_eps, self._bias(module), add=add
        )
        return out

    def _project(self, layer: str, modules: Sequence[str], x: range, use: str) -> range:
        """Those of `modules` that exist, side by side. Neighbours of one format run as one matrix."""
        present = [layer + module for module in modules if self._has(layer + module)]
        parts = [(self._matrix(module), self._bias(module)) for module in present]
        rest = out = self._columns(use, sum(weight.shape[0] for weight, _ in parts))
        for (_, has_bias), alike in itertools.groupby(parts, lambda part: (_format(part[0]), part[1] is not None)):
            weights, biases = zip(*alike, strict=True)
            matrix = self._pack(weights)
            self.body.project(x, rest[: matrix.rows], matrix, torch.cat(biases) if has_bias else None)
            rest = rest[matrix.rows :]
        return out

    def _enter(self, norm: str) -> range:
        return self._norm(self.body, norm, self.hidden, self._columns("normed", len(self.hidden)))

    def _leave(self, layer: str, module: str, norm: str, x: range) -> None:
        """Project a part's result and add it to the hidden state, through a second norm if there is one."""
        if self._has(layer + norm):
            self._norm(self.body, layer + norm, self._project(layer, [module], x, "normed"), self.hidden, add=True)
        else:
            matrix, bias = self._pack([self._matrix(layer + module)]), self._bias(layer + module)
            self.body.project(x, self.hidden, matrix, bias, scale=self._spec.residual_scale, add=True)

    def _angles_of(self, mixer: Attention) -> range:
        if mixer.rotary is None:
            return self.angles[:0]
        rotaries = self._spec.rotaries
        start = sum(rotary.turned for rotary in rotaries[: rotaries.index(mixer.rotary)])
        return self.angles[start : start + mixer.rotary.turned]

    def attention(self, layer: str, mixer: Attention) -> None:
        x = self._project(layer, ("attn_qkv", "attn_q", "attn_k", "attn_v"), self._enter(f"{layer}attn_norm"), "qkv")
        mixed = self._columns("mixed", mixer.heads * mixer.head_width)
        queries, keys = x[: len(mixed)], x[len(mixed) :][: mixer.key_heads * mixer.head_width]
        for norm, part in (("attn_q_norm", queries), ("attn_k_norm", keys)):
            if self._has(layer + norm):
                self._norm(self.body, layer + norm, part, part)
        self.body.attend(x, mixed, mixer.head_width, self._angles_of(mixer), mixer.scale, mixer.cap, mixer.window)
        self._leave(layer, "attn_output", "post_attention_norm", mixed)

    def feed_forward(self, layer: str, part: FeedForward) -> None:
        x = self._project(layer, ("ffn_gate", "ffn_up"), self._enter(f"{layer}ffn_norm"), "inner")
        inner = x[: part.width]
        self.body.activate(x, inner, part.activation)
        self._leave(layer, "ffn_down", "post_ffw_norm", inner)


Lowering = Callable[[Lowered, str, Any], None]
MIXERS: dict[type, Lowering] = {Attention: Lowered.attention}
FEED_FORWARDS: dict[type, Lowering] = {FeedForward: Lowered.feed_forward}


def _lowering_of(part: object, known: dict[type, Lowering]) -> Lowering:
    if type(part) not in known:
        raise ValueError(f"The CPU decoder has no layer of the kind {type(part).__name__}")
    return known[type(part)]


def _format(weight: Tensor | Blocks) -> str | None:
    return weight.format if isinstance(weight, Blocks) else None
