"""Read a model's weights one tensor at a time, whatever they are stored in."""

from collections.abc import Callable, Iterator

from torch import Tensor

from lowprec.models.family import family_of
from lowprec.models.source import ModelSource
from lowprec.quant import Blocks, dequantize, quantize


def dense(source: ModelSource, name: str, weight: Tensor | Blocks) -> Tensor:
    """`weight` as a tensor in the layout that the model's module has."""
    if isinstance(weight, Tensor):
        return weight
    return source.layout.as_stored(name, dequantize(weight)).contiguous()


def weight_reader(source: ModelSource, *, blocks: bool = False) -> Callable[[str], Tensor | Blocks]:
    """A function from a name in `state_dict()` to that tensor, in its stored dtype or, if an adapter changed it, fp32.

    With `blocks`, the matrices of `source.stored_formats` stay undecoded.
    """
    read_stored = source.stored.reader(blocks)

    def read(name: str) -> Tensor | Blocks:
        stored = read_stored(name)
        if source.adapter and source.adapter.changes(name):
            return source.adapter.merge(name, dense(source, name, stored), source.layout)
        return stored

    return read


def read_weights(source: ModelSource, *, blocks: bool = False) -> Iterator[tuple[str, Tensor | Blocks]]:
    """Every tensor in the model's own order, as `weight_reader` gives it. Tied ones come once, by their first name."""
    read = weight_reader(source, blocks=blocks)
    return ((name, read(name)) for name in source.layout.shapes)


class WeightsByRole:
    """From `read`, which goes by stock names. What `rounding` gives a format is quantized, unless it is already."""

    def __init__(self, source: ModelSource, read: Callable[[str], Tensor | Blocks], rounding: dict[str, str]) -> None:
        family = family_of(source.config)
        assert family
        self._family, self._layout, self._read, self._rounding = family, source.layout, read, rounding
        self._names = {family.tensor_name(name): name for name in source.layout.shapes}
        self.keys = self._names.keys()

    def read(self, key: str) -> Tensor | Blocks:
        name = self._names[key]
        weight = self._read(name)
        if isinstance(weight, Blocks):
            return weight
        rows = self._family.as_used(key, self._layout.by_output(name, weight.detach().cpu()))
        return quantize(rows, self._rounding[name]) if name in self._rounding else rows
