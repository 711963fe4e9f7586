"""The one interface to a model's stored weights."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from lowprec.quant import Blocks


class StoredWeights(abc.ABC):
    """Where a model's tensors are: in a folder, in a GGUF file or in memory."""

    formats: Mapping[str, str] = {}  # of the weights that are stored as blocks which our kernels multiply
    block_formats: Sequence[str] = ()  # every quantized type that is stored
    resized: Sequence[str] = ()  # weights whose stored shape is not the model's, so that an adapter must replace them

    @abc.abstractmethod
    def files(self) -> list[Path]:
        """Those that hold the weights, downloaded if need be."""

    @abc.abstractmethod
    def reader(self, blocks: bool) -> Callable[[str], Tensor | Blocks]:
        """A function from a weight's name to its values. With `blocks`, those in `formats` stay undecoded."""

    def spare_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Stored tensors that are no part of the language model, such as a vision tower's."""
        return iter(())

    @property
    def wrapper_rules(self) -> list[Any] | None:
        """transformers' rules by which a multimodal wrapper was stored; None for a language model alone."""
        return None
