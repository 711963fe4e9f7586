"""Translate a model of one of the GGUF architectures into programs for the native decoder."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowprec.gguf.architectures import ARCHITECTURES
from lowprec.gguf.metadata import layer_windows
from lowprec.kernels.cpu.library import Library
from lowprec.kernels.panels import Panels
from lowprec.kernels.program import Program
from lowprec.models.source import ModelSource
from lowprec.quant import Blocks


class Translation:
    """`body` leaves each token's state in its columns `hidden`; `head` turns the same columns into its `logits`.

    Layers go by GGUF's names, which say what each is for in any architecture. Their numbers come from `stock`, the
    empty transformers model.
    """

    def __init__(
        self,
        source: ModelSource,
        stock: Any,
        read: Callable[[str], Tensor | Blocks],
        library: Library,
        dtype: torch.dtype,
    ) -> None:
        config = self._config = source.config
        self._arch, self._source, self._read, self._dtype = ARCHITECTURES[config.model_type], source, read, dtype
        self._names = {self._arch.tensor_name(name): name for name in source.layout.shapes}
        self._eps = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
        self.body, self.head = Program(library), Program(library)
        self.hidden = self.body.columns(config.hidden_size)
        kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
        by_kind = set(getattr(config, "rope_parameters", None) or ()) >= set(kinds)
        self.rope_kinds = sorted(set(kinds)) if by_kind else [None]  # one table of angles for each

        embedding = self._pack([self._matrix("token_embd")])
        gemma = self._arch.name.startswith("gemma")
        self.body.lookup(embedding, self.hidden, config.hidden_size**0.5 if gemma else 1.0)
        if self._has("position_embd"):
            self.body.lookup(self._pack([self._matrix("position_embd")]), self.hidden, by_position=True)
        self._spare: dict[str, range] = {}
        for index, (kind, window) in enumerate(zip(kinds, layer_windows(config), strict=True)):
            name = next(self._names[key] for key in self._names if key.startswith(f"blk.{index}.attn_output."))
            self._attention(f"blk.{index}.", stock.get_submodule(name.rsplit(".", 2)[0]), kind, window)
            self._feed_forward(f"blk.{index}.", gelu=gemma or self._arch.name == "gpt2")

        self.head.columns(config.hidden_size)
        self._norm(self.head, "output_norm", self.hidden, self.hidden)
        output = self._pack([self._matrix("output")]) if self._has("output") else embedding
        self.logits = self.head.columns(output.rows)
        self.head.project(self.hidden, self.logits, output)

    def _has(self, module: str) -> bool:
        return f"{module}.weight" in self._names

    def _vector(self, key: str) -> Any:
        return self._read(self._names[key]) if key in self._names else None

    def _matrix(self, module: str) -> Tensor | Blocks:
        weight = self._read(name := self._names[f"{module}.weight"])
        if isinstance(weight, Blocks):
            return weight
        return (weight.T if name in self._source.layout.transposed else weight).to(self._dtype)

    def _pack(self, weights: Sequence[Tensor | Blocks]) -> Panels:
        parts = [weight.data for weight in weights]
        return Panels.pack(self.body.library, torch.cat(parts) if parts[1:] else parts[0], _format(weights[0]))

    def _columns(self, use: str, width: int) -> range:
        """Every layer works in the same columns."""
        if use not in self._spare:
            self._spare[use] = self.body.columns(width)
        return self._spare[use]

    def _norm(self, program: Program, module: str, x: range, out: range, add: bool = False) -> range:
        gain = self._vector(f"{module}.weight").float() + self._arch.norm_offset
        program.norm(x, out, gain, self._eps, self._vector(f"{module}.bias"), add=add)
        return out

    def _project(self, layer: str, modules: Sequence[str], x: range, out: range | str, add: bool = False) -> range:
        """Those of `modules` that exist, side by side. Neighbours of one format run as one matrix."""
        pairs = [(self._matrix(layer + m), self._vector(f"{layer}{m}.bias")) for m in modules if self._has(layer + m)]
        rest = out = self._columns(out, sum(weight.shape[0] for weight, _ in pairs)) if isinstance(out, str) else out
        for _, group in itertools.groupby(pairs, lambda pair: (_format(pair[0]), pair[1] is None)):
            weights, biases = zip(*group, strict=True)
            matrix = self._pack(weights)
            self.body.project(x, rest[: matrix.rows], matrix, None if biases[0] is None else torch.cat(biases), add=add)
            rest = rest[matrix.rows :]
        return out

    def _enter(self, norm: str) -> range:
        return self._norm(self.body, norm, self.hidden, self._columns("normed", len(self.hidden)))

    def _leave(self, layer: str, module: str, norm: str, x: range) -> None:
        """Add a branch's result to the hidden state, through Gemma's second norm if there is one."""
        if self._has(layer + norm):
            self._norm(self.body, layer + norm, self._project(layer, [module], x, "normed"), self.hidden, add=True)
        else:
            self._project(layer, [module], x, self.hidden, add=True)

    def _attention(self, layer: str, module: Any, kind: str | None, window: int) -> None:
        config, width = self._config, module.head_dim
        x = self._project(layer, ("attn_qkv", "attn_q", "attn_k", "attn_v"), self._enter(f"{layer}attn_norm"), "qkv")
        mixed = self._columns("mixed", config.num_attention_heads * width)
        queries, keys = x[: len(mixed)], x[len(mixed) : (len(x) + len(mixed)) // 2]
        for norm, part in (("attn_q_norm", queries), ("attn_k_norm", keys)):
            if self._has(layer + norm):
                self._norm(self.body, layer + norm, part, part)
        cap = getattr(module, "attn_logit_softcapping", None) or 0.0
        table = self.rope_kinds.index(kind) if kind in self.rope_kinds else 0
        turned = int(width * config.rope_parameters.get("partial_rotary_factor", 1)) if self._arch.rope_types else 0
        self.body.attend(x, mixed, width, getattr(module, "scaling", width**-0.5), cap, window, table, turned)
        self._leave(layer, "attn_output", "post_attention_norm", mixed)

    def _feed_forward(self, layer: str, gelu: bool) -> None:
        x = self._project(layer, ("ffn_gate", "ffn_up"), self._enter(f"{layer}ffn_norm"), "inner")
        inner = x if self._arch.name == "gpt2" else x[: len(x) // 2]
        self.body.activate(x, inner, gelu)
        self._leave(layer, "ffn_down", "post_ffw_norm", inner)


def _format(weight: Tensor | Blocks) -> str | None:
    return weight.format if isinstance(weight, Blocks) else None
