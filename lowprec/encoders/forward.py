"""An encoder's forward pass over packed texts.

It takes its `Parts` by their GGUF names: tables and linear layers are called, and norms give a `weight` and a `bias`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lowprec.architectures.encoders.base import DropoutRates, EncoderSpec
from lowprec.encoders.batch import PackedTexts
from lowprec.kernels.bidirectional import within_texts
from lowprec.kernels.dispatch import wide
from lowprec.kernels.random import Stream, make_key
from lowprec.nn import fused
from lowprec.nn.encoder_layers import NO_DROPOUT, Dropout, RelativeBias, attention, dropout, gelu, layer_norm

Parts = Mapping[str, Any]
_FARTHEST_BUCKET = 128  # the distance from which all share one bias
_DROPOUT_SITES = ("embedding", "attention", "attention_output", "inner", "output")


def relative_buckets(reach: int, count: int) -> Tensor:
    """T5's bucket of each distance from -reach to reach: one each for the near ones, then by their logarithm."""
    distances = torch.arange(-reach, reach + 1, device="cpu")
    sizes, each_side, near = distances.abs(), count // 2, count // 4
    steps = (sizes.clamp(min=near).float() / near).log() / math.log(_FARTHEST_BUCKET / near) * (each_side - near)
    buckets = torch.where(sizes < near, sizes, (near + steps.long()).clamp(max=each_side - 1))
    return torch.where(distances > 0, buckets + each_side, buckets).int()


def _one_by_one(layers: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
    return [layer(x) for layer in layers]


class ForwardPass:
    """What the layers share in one pass. Call `embed`, then `layer` for each, then `finish`."""

    def __init__(
        self,
        spec: EncoderSpec,
        texts: PackedTexts,
        device: torch.device,
        rates: DropoutRates | None = None,
        seed: int = 0,
        apply_each: Callable[[Sequence[Any], Tensor], Sequence[Tensor]] = _one_by_one,
    ) -> None:
        self._apply_each = apply_each
        texts.check(spec)
        self._spec, self._texts, self._device, self._rates, self._seed = spec, texts, device, rates, seed
        self._visible = {window: within_texts(texts.lengths, window) for window in set(spec.windows or [None])}
        self._bias: RelativeBias | None = None
        self._angles: dict[float, tuple[Tensor, Tensor]] = {}

    def _dropout(self, site: str, layer: int = 0) -> Dropout:
        if self._rates is None or not (rate := float(getattr(self._rates, site))):
            return NO_DROPOUT
        return Dropout(rate, make_key(self._seed, layer, _DROPOUT_SITES.index(site), Stream.DROPOUT))

    def _norm(self, norm: Any, x: Tensor, residual: Tensor | None = None, drop: Dropout = NO_DROPOUT) -> Tensor:
        return layer_norm(x, norm.weight, norm.bias, self._spec.eps, residual, drop)

    def embed(self, parts: Parts) -> Tensor:
        spec, texts, device = self._spec, self._texts, self._device
        x, added = parts["token_embd"](texts.ids.to(device)), None
        if "position_embd" in parts:
            added = parts["position_embd"]((texts.positions + spec.first_position).to(device))
            if spec.token_types:
                added = added + parts["token_types"](texts.types.to(device))
        if spec.relative_buckets:
            values = wide(parts["attn_rel_b"](torch.arange(spec.relative_buckets, device=device)))
            buckets = relative_buckets(int(texts.lengths.max()) - 1, spec.relative_buckets)
            self._bias = RelativeBias(values.T.contiguous(), buckets.to(device))
        self._angles = {base: self._cos_and_sin(base, x.dtype) for base in set(spec.rope_bases)}
        return dropout(self._norm(parts["token_embd_norm"], x, added), self._dropout("embedding"))

    def _cos_and_sin(self, base: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        width = self._spec.width // self._spec.heads
        frequencies = 1 / base ** (torch.arange(0, width, 2, device="cpu").float() / width)
        # In fp64, so that no bit depends on which of torch's loops, vector or scalar, an angle falls in.
        angles = (torch.arange(int(self._texts.lengths.max()), device="cpu")[:, None] * frequencies).double()
        cos, sin = (table.to(dtype).repeat(1, 2)[self._texts.positions] for table in (angles.cos(), angles.sin()))
        return cos[None].to(self._device), sin[None].to(self._device)

    def layer(self, index: int, parts: Parts, x: Tensor) -> Tensor:
        after_attention, after_output = self._dropout("attention_output", index), self._dropout("output", index)
        if self._spec.pre_norm:
            normed = self._norm(parts["attn_norm"], x) if "attn_norm" in parts else x
            x = x + dropout(self._attend(index, parts, normed), after_attention)
            return x + dropout(self._feed_forward(index, parts, self._norm(parts["ffn_norm"], x)), after_output)
        x = self._norm(parts["attn_output_norm"], self._attend(index, parts, x), x, after_attention)
        return self._norm(parts["layer_output_norm"], self._feed_forward(index, parts, x), x, after_output)

    def _attend(self, index: int, parts: Parts, x: Tensor) -> Tensor:
        spec = self._spec
        if "attn_qkv" in parts:
            projected = parts["attn_qkv"](x).chunk(3, 1)
        else:
            projected = self._apply_each([parts["attn_q"], parts["attn_k"], parts["attn_v"]], x)
        query, key, value = (each.unflatten(1, (spec.heads, -1)) for each in projected)
        if spec.rope_bases:
            angles = self._angles[spec.rope_bases[index]]
            query, key = (fused.rotary(each.transpose(0, 1)[None], *angles)[0].transpose(0, 1) for each in (query, key))
        visible = self._visible[spec.windows[index] if spec.windows else None]
        mixed = attention(query, key, value.contiguous(), visible, self._bias, self._dropout("attention", index))
        return parts["attn_output"](mixed.flatten(1))

    def _feed_forward(self, index: int, parts: Parts, x: Tensor) -> Tensor:
        inner = parts["ffn_up"](x)
        if self._spec.gated:
            gate, values = inner.chunk(2, 1)
            inner = gelu(gate) * values
        else:
            inner = gelu(inner)
        return parts["ffn_down"](dropout(inner, self._dropout("inner", index)))

    def finish(self, parts: Parts, x: Tensor) -> Tensor:
        return self._norm(parts["output_norm"], x) if "output_norm" in parts else x
