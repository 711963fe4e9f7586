"""Find out what a stock module computes by running it, so that modules are replaced by kind and never on trust.

A probe runs a shallow copy with stand-in weights. It therefore costs nothing, and works on a model whose own weights
are absent, sharded or quantized.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def sample(*shape: int) -> Tensor:
    """Fixed values from 0.001 to 1,000, row by row: small enough to meet an epsilon, large enough to meet any cap."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return values * torch.logspace(-3, 3, shape[-2], dtype=torch.float32, device="cpu")[:, None]


def run_stock(module: nn.Module, *inputs: Any, keywords: Any = None, **replacements: Any) -> Tensor | None:
    """What the module's class gives in training, with some attributes replaced; None if it cannot run so."""
    stand_in = copy.copy(module)
    buffers = {name: b.cpu() for name, b in module.named_buffers(recurse=False) if not b.is_meta}
    stand_in.__dict__.update(buffers | replacements, training=True)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            out = type(module).forward(stand_in, *inputs, **keywords or {})
    except Exception:  # any class may be here, and one that needs more arguments is simply not of this kind
        return None
    return out if isinstance(out, Tensor) else None


def same(stock: Tensor | None, ours: Tensor) -> bool:
    if stock is None or stock.shape != ours.shape:
        return False
    return bool(((stock - ours).abs() <= 1e-5 * ours.abs().amax(-1, keepdim=True)).all())


def first_match(stock: Tensor | None, options: tuple[Any, ...], ours: Callable[[Any], Tensor]) -> Any:
    """The first option with which `ours` gives what the stock module gave, or None."""
    return next((option for option in options if same(stock, ours(option))), None)
