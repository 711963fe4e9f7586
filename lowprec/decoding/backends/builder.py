"""The steps that lowering is written in: take a tensor, reserve columns, apply a norm or a matrix."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowprec.architectures.rotary import Rotary
from lowprec.architectures.spec import ModelSpec
from lowprec.kernels.cpu.library import Library
from lowprec.kernels.panels import Panels
from lowprec.kernels.program import Program
from lowprec.models.source import ByRole
from lowprec.quant import Blocks, dequantize

Weight = Tensor | Blocks


class Builder:
    """Adds instructions to `program`. Tensors go by their names within the layer that `prefix` names."""

    def __init__(self, spec: ModelSpec, weights: ByRole, library: Library, dtype: torch.dtype) -> None:
        self.spec, self._weights, self._dtype = spec, weights, dtype
        self.program, self.prefix = Program(library), ""
        self.unused = set(weights.keys)
        self.hidden = self.program.columns(spec.width)
        self.angles = self.program.columns(sum(rotary.columns for rotary in spec.rotaries))
        self.cached_keys: dict[str, int] = {}  # what `Program.attend` gave, by the layer's prefix
        self._shared: dict[tuple[str, int], range] = {}

    def has(self, name: str) -> bool:
        return self.prefix + name in self._weights.keys

    def _read(self, name: str) -> Weight:
        self.unused.discard(self.prefix + name)
        return self._weights.read(self.prefix + name)

    def take(self, name: str) -> Tensor:
        weight = self._read(name)
        return dequantize(weight) if isinstance(weight, Blocks) else weight

    def optional(self, name: str) -> Any:
        return self.take(name) if self.has(name) else None

    def matrix(self, module: str) -> Weight:
        weight = self._read(f"{module}.weight")
        return weight if isinstance(weight, Blocks) else torch.atleast_2d(weight).to(self._dtype)

    def pack(self, *weights: Weight, count: int = 1) -> Panels:
        """Matrices of one format, one above the other."""
        parts = [weight.data for weight in weights]
        rows = torch.cat(parts) if len(parts) > 1 else parts[0]
        return Panels.pack(self.program.library, rows, _format(weights[0]), count)

    def columns(self, use: str, width: int) -> range:
        """Every layer works in the same columns."""
        if (use, width) not in self._shared:
            self._shared[use, width] = self.program.columns(width)
        return self._shared[use, width]

    def angles_of(self, rotary: Rotary | None) -> range:
        if rotary is None:
            return self.angles[:0]
        rotaries = self.spec.rotaries
        return self.angles[sum(each.columns for each in rotaries[: rotaries.index(rotary)]) :][: rotary.columns]

    def norm(self, module: str, x: range, out: range, scale: float = 1.0, add: bool = False) -> range:
        gain, bias = self.take(f"{module}.weight").float() * scale, self.optional(f"{module}.bias")
        self.program.norm(x, out, gain, self.spec.norm_eps, bias, add=add)
        return out

    def project(self, modules: Sequence[str], x: range, use: str) -> range:
        """Those of `modules` that exist, side by side."""
        present = [module for module in modules if self.has(f"{module}.weight")]
        parts = [(self.matrix(module), self.optional(f"{module}.bias")) for module in present]
        return self.project_into(parts, x, self.columns(use, sum(weight.shape[0] for weight, _ in parts)))

    def project_into(self, parts: Sequence[tuple[Weight, Tensor | None]], x: range, out: range) -> range:
        """Matrices with their biases. Neighbours of one format run as one."""
        rest = out
        for (_, has_bias), alike in itertools.groupby(parts, lambda part: (_format(part[0]), part[1] is not None)):
            weights, biases = zip(*alike, strict=True)
            matrix = self.pack(*weights)
            self.program.project(x, rest[: matrix.rows], matrix, torch.cat(biases) if has_bias else None)
            rest = rest[matrix.rows :]
        return out

    def enter(self, norm: str) -> range:
        """The hidden state as a part reads it."""
        return self.norm(norm, self.hidden, self.columns("normed", len(self.hidden)))

    def leave(self, module: str, x: range, norm: str = "") -> None:
        """Project a part's result and add it to the hidden state, through `norm` if that exists."""
        scale = self.spec.residual_scale
        if self.has(f"{norm}.weight"):
            self.norm(norm, self.project([module], x, "normed"), self.hidden, scale, add=True)
        else:
            matrix, bias = self.pack(self.matrix(module)), self.optional(f"{module}.bias")
            self.program.project(x, self.hidden, matrix, bias, scale=scale, add=True)


def _format(weight: Weight) -> str | None:
    return weight.format if isinstance(weight, Blocks) else None
