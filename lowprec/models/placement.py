"""Which stored tensors make each of a model's, by transformers' own rules for renaming, fusing and splitting them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

Read = Callable[[str], Tensor]  # from a stored key to its tensor


@dataclass
class _Conversion:
    """One rule at one place, such as the stacking of one layer's experts."""

    model: Any
    rule: Any
    first_result: str
    patterns: dict[str, str] = field(default_factory=dict)  # the part of the rule that each stored key matched

    def results(self, read: Read) -> dict[str, Tensor]:
        rule = copy.deepcopy(self.rule)
        for key, pattern in self.patterns.items():
            rule.add_tensor(self.first_result, key, pattern, read(key))
        made = rule.convert(self.first_result, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


@dataclass(frozen=True)
class Place:
    """Where one tensor of a model comes from."""

    keys: tuple[str, ...]
    shape: tuple[int, ...]
    conversion: _Conversion | None = None  # without one, it is its only key's tensor as stored
    result: str = ""

    def read(self, read: Read) -> Tensor:
        if self.conversion is None:
            return read(self.keys[0])
        tensor = self.conversion.results(read)[self.result].contiguous()
        is_part = tensor.nbytes < tensor.untyped_storage().nbytes()
        return tensor.clone() if is_part else tensor


@dataclass
class Placement:
    places: dict[str, Place]  # by the model's names
    strays: dict[str, str]  # the keys that have no place, each with the name that the rules gave it
    rules: list[Any]  # those that applied, which saving reverses


def place(model: Any, stored: dict[str, Tensor]) -> Placement:
    """As `from_pretrained` would load `stored`, whose tensors may be on the meta device, into `model`."""
    rules, own = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    places, strays = {}, {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if name not in own or name in places:
            strays[key] = name
        elif pattern is None:
            places[name] = Place((key,), tuple(stored[key].shape))
        else:
            conversions.setdefault(name, _Conversion(model, by_pattern[pattern], name)).patterns[key] = pattern
    for conversion in conversions.values():
        for name, tensor in conversion.results(stored.__getitem__).items():
            places[name] = Place(tuple(conversion.patterns), tuple(tensor.shape), conversion, name)
    return Placement(places, strays, [rule for rule in rules if rule.was_used()])
