"""What the training loop asks of the model that it trains."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor, nn

from lowprec.data.examples import Examples
from lowprec.nn.quantized import QuantizedLayer

Result = TypeVar("Result")


def decoder_layers(model: Any) -> list[nn.Module]:
    """The repeated layers of a transformers model."""
    kinds = set(model._no_split_modules or ())
    return [module for module in model.modules() if type(module).__name__.removeprefix("FSDP") in kinds]


class PackedBatch(Protocol):
    """The examples of one pass. Beyond these two, a batch carries whatever its model needs."""

    @property
    def input_ids(self) -> Tensor: ...

    @property
    def indices(self) -> tuple[int, ...]: ...


class Trainable(nn.Module, abc.ABC):
    """Wraps a transformers `model`. Call `calibrate` once its weights are in place."""

    unsupported: ClassVar[tuple[str, ...]] = ()  # the keys of a config that cannot be set for this kind of model
    recomputes_by_itself: ClassVar[bool] = False  # whether or not transformers has activation checkpointing for it

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__()
        self.model, self.device = model, device
        self.packs = False  # whether several examples can share a row
        self.shares_prefixes = False  # whether they can also share the tokens with which they begin

    @classmethod
    def of(cls, model: Any, source: Any, device: torch.device) -> "Trainable":
        return cls(model, device)

    @staticmethod
    def add_head(model: Any, source: Any, dtype: torch.dtype) -> dict[str, torch.Size]:
        """Give an empty model the parameters that its source does not store, and name them. They start as zeros."""
        return {}

    @property
    def blocks(self) -> list[nn.Module]:
        """The repeated layers, which are compiled and sharded one by one."""
        return decoder_layers(self.model)

    def lazy_tables(self, is_alone: bool) -> list[Tensor]:
        """The tables of which a step updates only the rows that it used. With one process, their gradient is sparse."""
        return []

    def describe_in(self, source: Any) -> None:
        """Before a save, on every rank: give `source` whatever was learned beside the weights that it has."""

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
