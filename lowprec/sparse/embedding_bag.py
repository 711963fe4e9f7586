"""A pooled lookup that trains its own table in the backward pass."""

import operator
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lowprec.kernels.cpu.library import DTYPE_CODES
from lowprec.kernels.dispatch import require
from lowprec.kernels.graph import aggregate
from lowprec.kernels.random import draw_seed, make_key
from lowprec.kernels.sparse import as_indices, check_range, check_settings, rowwise_adagrad


class EmbeddingBag(nn.Module):
    """`torch.nn.EmbeddingBag` whose backward pass applies rowwise Adagrad. `weight.grad` stays None.

    The result has the table's dtype, or `output_dtype=torch.float32`, in which small gradients do not underflow.
    """

    state: Tensor
    counter: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        lr: float = 1e-2,
        eps: float = 1e-10,
        rounding: str = "stochastic",
        seed: int | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        output_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_settings(lr, eps, rounding)
        require(mode in ("sum", "mean"), f"mode must be sum or mean, not {mode!r}")
        require(output_dtype in (None, dtype, torch.float32), "output_dtype must be the table's or torch.float32")
        self.num_embeddings, self.embedding_dim, self.mode = num_embeddings, embedding_dim, mode
        self.lr, self.eps, self.rounding = lr, eps, rounding
        self.include_last_offset, self._widens = include_last_offset, output_dtype == torch.float32
        self.weight = nn.Parameter(torch.empty(num_embeddings, embedding_dim, device=device, dtype=dtype))
        self._check_dtype()
        if padding_idx is not None:
            require(-num_embeddings <= padding_idx < num_embeddings, f"padding_idx {padding_idx} is not in the table")
            padding_idx %= num_embeddings
        self.padding_idx = padding_idx
        self.register_buffer("state", torch.zeros(num_embeddings, device=device, dtype=torch.float32))
        self.reset_parameters()
        # The seed and the number of updates, so that a reloaded table goes on with the same random bits.
        seed = draw_seed() if seed is None else (operator.index(seed) + 2**63) % 2**64 - 2**63  # torch's are unsigned
        self.register_buffer("counter", torch.tensor([seed, 0], device=device))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the table anew, as torch does, and forget the gradients that it has seen."""
        self.weight.normal_()
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0
        self.state.zero_()

    def _check_dtype(self) -> None:
        require(self.weight.dtype in DTYPE_CODES, f"A table is float16, bfloat16 or float32, not {self.weight.dtype}")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casting the module leaves the state in fp32, and the counter in int64."""
        state, counter = self.state, self.counter
        super()._apply(fn, recurse)
        if self.state.dtype != torch.float32:
            self.state = state.to(self.state.device)
        if self.counter.dtype != torch.int64:
            self.counter = counter.to(self.counter.device)
        return self

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, mode={self.mode!r}, lr={self.lr}"

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """`input` is a matrix with a bag in each row, or a vector that `offsets` cuts into bags."""
        self._check_dtype()
        for name, given in (("input", input), ("offsets", offsets), ("per_sample_weights", per_sample_weights)):
            if not isinstance(given, Tensor) and (given is not None or name == "input"):
                raise TypeError(f"{name} must be a Tensor, not {type(given).__name__}")
        scales, weight = per_sample_weights, self.weight
        if scales is not None:
            require(self.mode == "sum", "per_sample_weights needs mode='sum'")
            fits = scales.shape == input.shape and scales.device == weight.device
            require(fits, "per_sample_weights needs the shape and device of input")
            require(scales.dtype in (weight.dtype, torch.float32), "per_sample_weights must be fp32 or like the table")
            scales = scales.reshape(-1)
        indices = as_indices("input", input.reshape(-1), weight.device)
        check_range("input", indices, len(weight))
        bounds = self._bounds(input, offsets)
        if self.padding_idx is not None:
            kept = indices != self.padding_idx
            bounds = nn.functional.pad(kept.cumsum(0), (1, 0))[bounds]
            indices, scales = indices[kept], None if scales is None else scales[kept]
        return _Pooled.apply(weight, scales, indices, bounds, self)

    def _bounds(self, input: Tensor, offsets: Tensor | None) -> Tensor:
        if offsets is None:
            require(input.ndim == 2, "input must be a matrix, or a vector with offsets")
            return torch.arange(len(input) + 1, device=input.device) * input.shape[1]
        require(input.ndim == 1, "With offsets, input must be a vector")
        bounds = as_indices("offsets", offsets, input.device)
        if not self.include_last_offset:
            bounds = nn.functional.pad(bounds, (0, 1), value=len(input))
        rising = len(bounds) > 0 and bounds[0] == 0 and bounds[-1] == len(input) and (bounds[1:] >= bounds[:-1]).all()
        require(bool(rising), f"offsets must start at 0 and rise to the length of input, {len(input)}")
        return bounds

    def _update(self, grad: Tensor, indices: Tensor, lengths: Tensor, scales: Tensor | None) -> None:
        check_settings(self.lr, self.eps, self.rounding)
        if self.mode == "mean":
            grad = grad.float() / lengths.clamp(min=1)[:, None]
        scales = None if scales is None else scales.float().contiguous()
        settings = (self.rounding == "stochastic", make_key(*self.counter.tolist()), 0, float(self.lr), float(self.eps))
        rowwise_adagrad(self.weight, self.state, grad, indices, lengths, scales, *settings, 1.0)
        self.counter[1] += 1


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, scales: Tensor | None, indices: Tensor, bounds: Tensor, table: EmbeddingBag
    ) -> Tensor:
        ctx.table, ctx.bounds = table, bounds.clone()
        # Other lookups may update the table before this one's backward pass, which matters only to the scales.
        ctx.save_for_backward(indices, scales, weight[indices] if ctx.needs_input_grad[1] else None)
        shape, dtype = (len(bounds) - 1, weight.shape[1]), torch.float32 if table._widens else weight.dtype
        op = "copy" if scales is None else "mul"
        return aggregate(weight, indices, scales, None, op, table.mode, bounds, None, shape, dtype)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (indices, scales, found), lengths, for_scales = ctx.saved_tensors, ctx.bounds.diff(), None
        if found is not None:
            bags = torch.repeat_interleave(lengths)
            for_scales = aggregate(found, None, grad, bags, "mul", "sum", None, None, scales.shape, scales.dtype)[0]
        if ctx.needs_input_grad[0]:
            ctx.table._update(grad, indices, lengths, scales)
        return None, for_scales, None, None, None
