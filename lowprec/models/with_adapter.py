"""Put an adapter on a model: translate its names, follow what it does to the vocabulary and the ties, and check it."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lowprec.adapters.peft_folder import Adapter
from lowprec.errors import ConfigError
from lowprec.models.skeleton import Layout
from lowprec.models.source import ModelSource
from lowprec.models.stored import StoredWeights
from lowprec.models.wrapper import Wrapper
from lowprec.notices import notice
from lowprec.quant import Blocks


def apply_adapter(source: ModelSource, adapter: Adapter) -> ModelSource:
    """`source` with `adapter`. If that has added tokens or parts the head from the embedding, the model follows."""
    adapter = in_text_names(adapter, source.wrapper)
    changes: dict[str, Any] = {}
    if _parts_ties(adapter, source.layout):
        changes["tie_word_embeddings"] = False
    if (rows := _embedding_rows(adapter, source)) is not None:
        changes["vocab_size"] = rows
    if changes:
        source = _reshaped(source, changes)
    _name_tied_changes_once(adapter, source.layout)
    adapter.check(source.layout)
    # A GGUF's blocks are the base as it was in training. Rounding their values again could move them.
    stored = {name: format for name, format in source.stored_formats.items() if name not in adapter.blocks}
    adapter.formats = {name: format for name, format in adapter.formats.items() if stored.get(name) != format}
    if missing := [name for name in source.stored.resized if name not in adapter.replaced]:
        raise ConfigError(
            f"The adapter {adapter.folder} changes the size of the vocabulary, and lacks {missing[0]}. "
            "Save it again with save_embedding_layers=True."
        )
    return dataclasses.replace(source, adapter=adapter)


def in_text_names(adapter: Adapter, wrapper: Wrapper | None) -> Adapter:
    """The adapter by the language model's names, without what it has for a wrapper's other parts."""
    if wrapper is None:
        return adapter
    names = {name: wrapper.text_name(name) for name in adapter.names}
    if others := [name for name, own in names.items() if own is None]:
        notice(
            f"The adapter {adapter.folder} also changes {len(others)} weight(s) outside the language model, such as "
            f"{others[0]}. Those changes are not used."
        )

    def renamed(table: dict[str, Any]) -> dict[str, Any]:
        return {own: value for name, value in table.items() if (own := names[name])}

    keys = ("updates", "replaced", "formats", "token_rows", "blocks")
    tables: dict[str, Any] = {key: renamed(getattr(adapter, key)) for key in keys}
    return dataclasses.replace(adapter, **tables, copies={own for name in adapter.copies if (own := names[name])})


def _parts_ties(adapter: Adapter, layout: Layout) -> bool:
    """Spread over a tied tensor's names what PEFT would, and say whether they then differ."""
    differ = False
    for aliases in (aliases for aliases in layout.aliases.values() if len(aliases) > 1):
        sharing = [alias for alias in aliases if adapter.keeps_ties or alias not in adapter.copies]
        for table in (adapter.replaced, adapter.token_rows):
            _spread(table, sharing)
            first, *others = (table.get(alias) for alias in aliases)
            differ |= not all(_same(first, other) for other in others)
        updated = [alias for alias in aliases if alias in adapter.updates]
        if updated and adapter.keeps_ties and len(updated) < len(aliases):
            raise ConfigError(
                f"The adapter {adapter.folder} shares its update of {updated[0]} (ensure_weight_tying). "
                "Merge it with PEFT, and use the result."
            )
        differ |= bool(updated)
    return differ


def _spread(table: dict[str, Any], names: list[str]) -> None:
    if given := [table[name] for name in names if name in table]:
        table.update({name: given[0] for name in names if name not in table})


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    if first is None or second is None:
        return first is second
    return first.ids == second.ids and torch.equal(first.values, second.values)


def _name_tied_changes_once(adapter: Adapter, layout: Layout) -> None:
    for name, (_, *repeats) in layout.aliases.items():
        for alias in repeats:
            if alias in adapter.updates or name in adapter.updates:
                raise ConfigError(
                    f"The adapter {adapter.folder} changes {name} and {alias} apart, which this model always ties. "
                    "Use it with PEFT."
                )
            adapter.replaced.pop(alias, None)
            adapter.token_rows.pop(alias, None)


def _embedding_rows(adapter: Adapter, source: ModelSource) -> int | None:
    """The size of the adapter's vocabulary, if that is not the model's."""
    name = source.layout.embedding
    table, shape = adapter.replaced.get(name), source.layout.shapes.get(name)
    if table is None or shape is None or table.shape[1:] != shape[1:] or len(table) == shape[0]:
        return None
    return len(table)


def _reshaped(source: ModelSource, changes: dict[str, Any]) -> ModelSource:
    config = copy.deepcopy(source.config)
    config.update(changes)
    changed = dataclasses.replace(source, config=config)
    layout = Layout(changed.skeleton(torch.float32))
    if "tie_word_embeddings" in changes and layout.aliases.keys() == source.layout.aliases.keys():
        raise ConfigError(f"This adapter changes weights apart that {source.name} always ties. Use it with PEFT.")
    return dataclasses.replace(changed, layout=layout, stored=_Reshaped(source.stored, source.layout, layout))


class _Reshaped(StoredWeights):
    """Stored weights for a model that has since been untied or resized. An adapter must replace the `resized`."""

    def __init__(self, stored: StoredWeights, before: Layout, after: Layout) -> None:
        self._stored, self.formats, self.block_formats = stored, stored.formats, stored.block_formats
        self._stored_names = {alias: name for name, aliases in before.aliases.items() for alias in aliases}
        self.resized = [
            name for name, shape in after.shapes.items() if shape != before.shapes[self._stored_names[name]]
        ]

    def spare_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return self._stored.spare_tensors()

    @property
    def wrapper_rules(self) -> list[Any] | None:
        return self._stored.wrapper_rules

    def files(self) -> Any:
        return self._stored.files()

    def reader(self, blocks: bool) -> Callable[[str], Tensor | Blocks]:
        read, read_dense = self._stored.reader(blocks), self._stored.reader(False)
        return lambda name: read(name) if self._stored_names[name] == name else read_dense(self._stored_names[name])
