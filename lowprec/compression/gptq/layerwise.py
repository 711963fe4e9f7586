"""Run a model in fp32 with one layer's weights in memory at a time. For the architectures that GGUF export knows."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.kernels.layers import soft_cap
from lowprec.models.load import empty_model
from lowprec.models.quirks import token_tables
from lowprec.models.source import ModelSource
from lowprec.models.weights import dense, weight_reader
from lowprec.quant import Blocks, dequantize


def float_rows(matrix: Tensor | Blocks, rows: slice | Tensor) -> Tensor:
    part = matrix[rows]
    return dequantize(part) if isinstance(part, Blocks) else part.float()


class _Recorder(nn.Module):
    """Stands in for a layer: keeps the arguments that it is called with, and returns `result` or else its input."""

    result: Tensor | None = None

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.hidden, self.args, self.kwargs = hidden, args, kwargs
        return hidden if self.result is None else self.result


class Layerwise:
    """The hidden states of equally long `windows` [count, length], taken through the model a layer at a time."""

    @torch.no_grad()
    def __init__(self, source: ModelSource, windows: Tensor, device: torch.device) -> None:
        self._source, self._device, self._read = source, device, weight_reader(source, blocks=True)
        model = empty_model(source, torch.float32)
        self._names = {module: name for name, module in model.named_modules()}
        self._body, self._head = model.base_model, model.get_output_embeddings()
        stack = next(module for module in self._body.children() if isinstance(module, nn.ModuleList))
        self._layers = list(stack)
        self._recorders = [_Recorder() for _ in stack]
        for index, recorder in enumerate(self._recorders):
            stack[index] = recorder

        # The body runs with recorders for layers, which gives each layer's mask, rotary angles and other inputs. An
        # embedding holds only the rows in use, since the whole of it in fp32 can outweigh a layer many times over.
        tables: list[Any] = token_tables(model)
        used, self._windows = windows.unique(return_inverse=True)
        for table in tables:
            table.weight = nn.Parameter(float_rows(self._stored(table), used), requires_grad=False)
            table.padding_idx = None
        for module in self._body.children():
            if module not in tables and module is not stack:
                self._load(module)
        self._body.to(device)
        recorded = [self._record(index) for index in range(len(windows))]
        self.hidden, self._calls = [hidden for hidden, _ in recorded], [calls for _, calls in recorded]

    def _record(self, window: int) -> tuple[Tensor, list[tuple[tuple[Any, ...], dict[str, Any]]]]:
        """The first layer's input, and each layer's other arguments."""
        self._run_body(window)
        return self._recorders[0].hidden, [(recorder.args, recorder.kwargs) for recorder in self._recorders]

    def __len__(self) -> int:
        return len(self._layers)

    @property
    def tokens(self) -> int:
        return self._windows.numel()

    @property
    def head(self) -> str:
        """The name of the head's weight, which is the embedding's if they are tied."""
        return self._weight_of(self._head)

    def _weight_of(self, module: nn.Module) -> str:
        alias = f"{self._names[module]}.weight"
        return next(name for name, aliases in self._source.layout.aliases.items() if alias in aliases)

    def _stored(self, module: nn.Module) -> Tensor | Blocks:
        return self._read(self._weight_of(module))

    def _load(self, module: nn.Module) -> None:
        names = {key: f"{self._names[module]}.{key}" for key in module.state_dict()}
        values = {key: dense(self._source, name, self._read(name)).float() for key, name in names.items()}
        module.load_state_dict(values, assign=True)

    def _run_body(self, index: int) -> Tensor:
        return self._body(input_ids=self._windows[index, None].to(self._device), use_cache=False).last_hidden_state

    @contextlib.contextmanager
    def layer(self, index: int) -> Iterator[dict[str, nn.Module]]:
        """Hold layer `index` in memory, and give its modules by their names in the model."""
        layer = self._layers[index]
        self._load(layer)
        try:
            yield dict(layer.to(self._device).named_modules(prefix=self._names[layer]))
        finally:
            layer.to("meta")

    @torch.no_grad()
    def advance(self, index: int) -> None:
        """Take every window through layer `index`, which must be held."""
        for window, hidden in enumerate(self.hidden):
            args, kwargs = self._calls[window][index]
            self.hidden[window] = self._layers[index](hidden, *args, **kwargs)

    @torch.no_grad()
    def finish(self) -> Tensor:
        """What the head is given for each token, [tokens, width], once every layer has run."""
        outputs = []
        for index, hidden in enumerate(self.hidden):
            self._recorders[-1].result = hidden
            outputs.append(self._run_body(index)[0])
        return torch.cat(outputs)

    def logits(self, hidden: Tensor, step: int) -> Iterator[Tensor]:
        """The logits for `finish`'s result, `step` entries of the vocabulary at a time."""
        head = self._stored(self._head)
        for start in range(0, head.shape[0], step):
            yield self._as_logits(hidden @ float_rows(head, slice(start, start + step)).to(hidden.device).T)

    def _as_logits(self, products: Tensor) -> Tensor:
        spec = self._source.spec
        assert spec
        return soft_cap(products.mul_(spec.logit_scale), spec.logit_cap)
