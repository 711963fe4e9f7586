"""What the training loop asks of the model that it trains."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from lowprec.data.examples import Examples
from lowprec.nn.quantized import QuantizedLayer

Result = TypeVar("Result")


class PackedBatch(Protocol):
    """The examples of one pass. Beyond these two, a batch carries whatever its model needs."""

    @property
    def input_ids(self) -> Tensor: ...

    @property
    def indices(self) -> tuple[int, ...]: ...


class Trainable(nn.Module, abc.ABC):
    """Wraps a transformers `model`. Call `calibrate` once its weights are in place."""

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__()
        self.model, self.device = model, device
        self.packs = False  # whether several examples can share a row
        self.shares_prefixes = False  # whether they can also share the tokens with which they begin

    @abc.abstractmethod
    def pack(self, examples: Examples, indices: Sequence[int], share_prefixes: bool = False) -> PackedBatch:
        """Those examples as one row, on the model's device."""

    @abc.abstractmethod
    def predict(self, batch: Any) -> Any:
        """What an objective's loss is given. It has the `batch`, and a `balancing_loss` that may be None."""

    @abc.abstractmethod
    def calibrate(self) -> None:
        """Set `packs` and `shares_prefixes`, and keep only the shortcuts that give the stock model's results."""

    @abc.abstractmethod
    def recompute_activations(self) -> None:
        """In training, compute each layer's activations again for the backward pass."""

    def forward(self, batch: PackedBatch, read: Callable[[Any], Result]) -> Result:
        """What `read`, such as a loss, makes of the predictions.

        It runs in here because DDP and FSDP synchronise only that, and FSDP holds the head's weight no longer.
        """
        return read(self.predict(batch))

    def train_without_dropout(self) -> None:
        """Like `eval`, except that activations are still recomputed, which transformers does only in training."""
        self.eval()
        self.training = True
        for module in self.modules():
            if getattr(module, "gradient_checkpointing", False):
                module.training = True

    def weights_changed(self) -> None:
        """Forget the blocks that were rounded from the earlier weights."""
        for module in self.modules():
            if isinstance(module, QuantizedLayer):
                module.rounded = None
