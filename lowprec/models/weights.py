"""Read a model's weights one tensor at a time, whatever they are stored in."""

from collections.abc import Callable, Iterator

from torch import Tensor

from lowprec.models.source import ModelSource
from lowprec.quant import Blocks, dequantize


def dense(source: ModelSource, name: str, weight: Tensor | Blocks) -> Tensor:
    """`weight` as a tensor in the layout that the model's module has."""
    if isinstance(weight, Tensor):
        return weight
    values = dequantize(weight)
    return values.T.contiguous() if name in source.layout.transposed else values


def weight_reader(source: ModelSource, *, blocks: bool = False) -> Callable[[str], Tensor | Blocks]:
    """A function from a name in `state_dict()` to that tensor, in its stored dtype or, if an adapter changed it, fp32.

    With `blocks`, a GGUF's Q4_0, IQ4_NL and Q8_0 matrices stay undecoded unless an adapter changes them.
    """
    read_stored = source.stored.reader(blocks)

    def read(name: str) -> Tensor | Blocks:
        stored = read_stored(name)
        if source.adapter is None:
            return stored
        base = dense(source, name, stored)
        merged = source.adapter.merge(name, base)
        return stored if merged is base else merged

    return read


def read_weights(source: ModelSource, *, blocks: bool = False) -> Iterator[tuple[str, Tensor | Blocks]]:
    """Every tensor in the model's own order, as `weight_reader` gives it. Tied ones come once, by their first name."""
    read = weight_reader(source, blocks=blocks)
    return ((name, read(name)) for name in source.layout.shapes)
