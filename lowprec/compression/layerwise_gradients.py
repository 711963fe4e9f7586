"""Gradients that show how a model's predictions depend on its weights, with one layer in memory at a time.

Two tokens are drawn from the model's own prediction at each position. If g is the gradient of the difference of their
logits over √2, then a small change e of the weights moves the predictions by a KL divergence of (g·e)²/2 on average.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.compression.gptq.layerwise import Layerwise, float_rows
from lowprec.models.source import ModelSource

_SLICE = 4096  # entries of the vocabulary whose logits exist at once
_KEPT_AS = torch.bfloat16  # every layer's inputs are kept, and an estimate needs no more of them


class LayerwiseGradients(Layerwise):
    """Gradients are taken on the first `traced` windows. Call `through_head`, `through_layer` downwards, `outside`."""

    def __init__(self, source: ModelSource, windows: Tensor, traced: int, device: torch.device) -> None:
        super().__init__(source, windows, device)
        self.traced = traced
        modules: list[Any] = list(self._body.modules())  # without the layers, in whose place it has recorders
        holders = [module for module in modules if isinstance(getattr(module, "weight", None), nn.Parameter)]
        weights = {self._weight_of(module): module.weight for module in holders}
        self._outside = {
            name: weight.requires_grad_() for name, weight in weights.items() if source.layout.is_quantizable(name)
        }
        with torch.enable_grad():  # again, so that each layer's arguments lead back to those weights
            for window in range(traced):
                self.hidden[window], self._calls[window] = self._record(window)
        self._starts = self.hidden[:traced]
        self._inputs: list[list[Tensor]] = []
        self._gradients: list[Tensor] = []

    def advance(self, index: int) -> None:
        self._inputs.append([hidden.detach().to("cpu", _KEPT_AS) for hidden in self.hidden])
        super().advance(index)

    def _run_layer(self, index: int, window: int, traced: bool) -> tuple[Tensor, Tensor]:
        hidden = self._inputs[index][window].to(self._device, torch.float32).requires_grad_(traced)
        args, kwargs = self._calls[window][index]
        with torch.set_grad_enabled(traced):
            return hidden, self._layers[index](hidden, *args, **kwargs)

    def replay(self, index: int) -> None:
        """Take the windows that are not traced through layer `index` again, for whatever hooks it has."""
        for window in range(self.traced, len(self.hidden)):
            self._run_layer(index, window, traced=False)

    @torch.enable_grad()
    def through_head(self, states: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """From `finish`'s result, the head's rows of the tokens that were drawn, and their gradient."""
        length = self._windows.shape[1]
        tokens, pairs = self._draw_pairs(states[: self.traced * length], generator).unique(return_inverse=True)
        rows = float_rows(self._stored(self._head), tokens).to(self._device).requires_grad_()
        for window, its_pairs in enumerate(pairs.to(self._device).split(length)):
            self._recorders[-1].result = last = self.hidden[window].detach().requires_grad_()
            products = (self._run_body(window)[0, :, None] * rows[its_pairs]).sum(-1)
            first, second = self._as_logits(products).unbind(1)
            ((first - second).sum() / math.sqrt(2)).backward(inputs=[last, rows])
            self._gradients.append(_gradient(last))
        return rows.detach(), _gradient(rows)

    @torch.no_grad()
    def _draw_pairs(self, states: Tensor, generator: torch.Generator) -> Tensor:
        """Two tokens for each position. A slice's draw replaces the last with its share of the probability so far."""
        drawn, total = torch.zeros(len(states), 2, dtype=torch.long), torch.tensor(-math.inf)
        for number, logits in enumerate(map(Tensor.cpu, self.logits(states, _SLICE))):
            mass = logits.logsumexp(1, keepdim=True)
            total = torch.logaddexp(total, mass)
            within = torch.multinomial(logits.softmax(1), 2, replacement=True, generator=generator)
            replaces = torch.rand(drawn.shape, generator=generator) < (mass - total).exp()
            drawn = torch.where(replaces, number * _SLICE + within, drawn)
        return drawn

    def through_layer(self, index: int, window: int, weights: list[Tensor]) -> list[Tensor]:
        """One traced window's gradients for some `weights` of layer `index`, which must be held."""
        hidden, output = self._run_layer(index, window, traced=True)
        output.backward(self._gradients[window], retain_graph=True, inputs=[hidden, *weights, *self._outside.values()])
        self._gradients[window] = _gradient(hidden)
        return [_gradient(weight) for weight in weights]

    def outside(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The matrices that come before the layers, with their gradients. An embedding has only the rows in use."""
        for start, gradient in zip(self._starts, self._gradients, strict=True):
            if start.requires_grad and self._outside:
                start.backward(gradient, inputs=list(self._outside.values()))
        return {name: (weight.detach(), _gradient(weight)) for name, weight in self._outside.items()}


def _gradient(tensor: Tensor) -> Tensor:
    """Take a tensor's gradient from it. One that nothing read has zeros."""
    gradient, tensor.grad = tensor.grad, None
    return torch.zeros_like(tensor) if gradient is None else gradient
