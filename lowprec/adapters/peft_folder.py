"""LoRA adapters in PEFT's folder format: reading, writing and merging into a base weight."""

import itertools
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lowprec.adapters.lora_update import Update, read_update, stored_matrices
from lowprec.adapters.peft_config import check_settings
from lowprec.errors import ConfigError, require_finite
from lowprec.formats import FORMATS
from lowprec.paths import at_revision, is_local, split_revision
from lowprec.quant import Blocks, dequantize, quantize
from lowprec.training_info.info import RunRecord

_PREFIX = "base_model.model."
_KEY = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
SIDECAR = "lowprec.json"  # beside PEFT's config, since PEFT warns of keys that it does not know
BASE_BLOCKS = "adapter_base.safetensors"
_VERSION, _VERSION_WITH_BLOCKS = 1, 2  # an older lowprec would pass over the blocks, so it must refuse them
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # despite its name, the rows themselves


class Layout(Protocol):
    """What an adapter must know of its model's tensors. `models/skeleton.py` has the class."""

    shapes: dict[str, tuple[int, ...]]
    transposed: set[str]

    def by_output(self, name: str, tensor: Tensor) -> Tensor: ...
    def as_stored(self, name: str, rows: Tensor) -> Tensor: ...
    def shape_by_output(self, name: str) -> tuple[int, ...]: ...
    def is_quantizable(self, name: str) -> bool: ...


@dataclass
class TokenRows:
    """The rows of some tokens in an embedding or a head, trained in place of the base's."""

    ids: list[int]
    values: Tensor


@dataclass
class Adapter:
    base_model: str
    updates: dict[str, Update]  # by the name of the weight
    replaced: dict[str, Tensor] = field(default_factory=dict)  # tensors that were trained whole
    base_format: str | None = None
    formats: dict[str, str] = field(default_factory=dict)  # of each weight that was quantized in training
    folder: Path | None = None
    token_rows: dict[str, TokenRows] = field(default_factory=dict)
    copies: set[str] = field(default_factory=set)  # those of `replaced` that PEFT trained as copies, outside any tie
    keeps_ties: bool = False
    blocks: dict[str, Tensor] = field(default_factory=dict)  # the bytes of those `formats` that GPTQ chose

    @property
    def names(self) -> list[str]:
        """Of every tensor that it changes."""
        return list(self.replaced | self.updates | self.token_rows | self.formats)

    def check(self, layout: Layout) -> None:
        """Refuse a base model that this adapter does not fit."""
        for name in self.names:
            there = layout.shapes.get(name)
            if there is None or not self._fits(name, there, layout):
                found = f"is {there} there, and another size in the adapter" if there else "this model lacks"
                raise ConfigError(
                    f"The adapter {self.folder} does not fit this model: it changes {name}, which {found}. "
                    f"It was trained on {self.base_model}."
                )

    def _fits(self, name: str, shape: tuple[int, ...], layout: Layout) -> bool:
        if name in self.replaced and self.replaced[name].shape != shape:
            return False
        if name in self.formats and (len(shape) < 2 or layout.shape_by_output(name)[-1] % self._block(name)):
            return False
        if name in self.blocks:
            matrix = layout.by_output(name, torch.empty(shape, device="meta"))
            if Blocks(self.formats[name], self.blocks[name]).shape != matrix.shape:
                return False
        rows, update = self.token_rows.get(name), self.updates.get(name)
        if rows and (rows.values.shape != (len(rows.ids), *shape[1:]) or max(rows.ids) >= shape[0]):
            return False
        if update is None:
            return True
        product = torch.empty(len(update.up), update.down.shape[1], device="meta")
        if update.experts:  # only those that we know are stored with a row for each output
            return layout.is_quantizable(name) and product.unflatten(0, (update.experts, -1)).shape == shape
        return self._by_output(name, product, layout).shape == shape

    def _block(self, name: str) -> int:
        return FORMATS[self.formats[name]].block

    def _is_embedding(self, name: str) -> bool:
        """To PEFT, an embedding is a layer with an input for each token."""
        return name in self.updates and self.updates[name].embedding

    def _by_output(self, name: str, tensor: Tensor, layout: Layout) -> Tensor:
        return tensor.T if self._is_embedding(name) else layout.by_output(name, tensor)

    def changes(self, name: str) -> bool:
        return name in self.replaced or name in self.formats or name in self.updates or name in self.token_rows

    def merge(self, name: str, weight: Tensor, layout: Layout) -> Tensor:
        """A tensor that the adapter `changes`, as the adapted model computes with it, in fp32."""
        rows = self._by_output(name, self.replaced.get(name, weight), layout)
        if name in self.blocks:
            rows = dequantize(Blocks(self.formats[name], self.blocks[name]))
        else:
            rows = dequantize(quantize(rows, self.formats[name])) if name in self.formats else rows.float()
        if update := self.updates.get(name):
            rows = update.added_to(rows)
        merged = rows.T if self._is_embedding(name) else layout.as_stored(name, rows)
        return self.with_token_rows(name, merged.contiguous())

    def with_token_rows(self, name: str, table: Tensor) -> Tensor:
        if (trained := self.token_rows.get(name)) is None:
            return table
        table = table.to(torch.promote_types(table.dtype, trained.values.dtype))
        return table.index_copy(0, torch.tensor(trained.ids, device=table.device), trained.values.to(table))

    @property
    def tokens(self) -> list[int]:
        """Those whose rows it has."""
        return [token for rows in self.token_rows.values() for token in rows.ids]


def read_adapter(folder: str | Path) -> Adapter:
    folder = Path(folder)
    try:
        return _read(folder)
    except ConfigError:
        raise
    except (
        OSError,
        SafetensorError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        re.error,
    ) as error:
        raise ConfigError(
            f"Cannot read the adapter in {folder} ({type(error).__name__}: {error}). "
            "It needs a whole adapter_config.json and adapter_model.safetensors."
        ) from None


def read_sidecar(folder: Path) -> dict[str, Any]:
    """What lowprec recorded of the base that an adapter or a model was trained from; nothing for another tool's."""
    ours = json.loads((folder / SIDECAR).read_bytes()) if (folder / SIDECAR).exists() else {}
    if ours.get("format_version", _VERSION) > _VERSION_WITH_BLOCKS:
        raise ConfigError(f"{folder} was written by a newer lowprec. Upgrade lowprec to use it.")
    return ours


def write_sidecar(folder: Path, base_format: str | None, formats: dict[str, str], has_blocks: bool = False) -> None:
    version = _VERSION_WITH_BLOCKS if has_blocks else _VERSION
    ours = {"format_version": version, "base_format": base_format, "grids": formats}
    (folder / SIDECAR).write_text(json.dumps(ours, indent=2) + "\n", encoding="utf-8")


def _read_blocks(path: Path, formats: dict[str, str]) -> dict[str, Tensor]:
    """They stay mapped to the file."""
    if not path.is_file():
        raise ConfigError(f"The adapter in {path.parent} lacks {path.name}, the base that it learned on. Copy it too.")
    blocks = load_file(path)
    for name, data in blocks.items():
        require_finite(str(path), name, Blocks(formats[name], data).scales)
    return blocks


def _base_model(folder: Path, named: str) -> str:
    """An adapter names a local base by a short path. While it is with its run, the run's record has the whole one."""
    record = RunRecord.of_folder(folder) if named.startswith("./") else None
    whole = Path(record.base_model) if record and record.base_model else None
    return str(whole) if whole and whole.name == Path(named).name and whole.exists() else named


def _read(folder: Path) -> Adapter:
    config, ours = json.loads((folder / "adapter_config.json").read_bytes()), read_sidecar(folder)
    check_settings(config, folder)
    base = _base_model(folder, config.get("base_model_name_or_path") or "").strip()
    if base and not is_local(base):
        base = at_revision(base, config.get("revision"))
    keeps_ties = bool(config.get("ensure_weight_tying"))
    adapter = Adapter(base, {}, folder=folder, keeps_ties=keeps_ties)
    adapter.base_format, adapter.formats = ours.get("base_format"), ours.get("grids", {})
    for format in (*adapter.formats.values(), *([] if adapter.base_format is None else [adapter.base_format])):
        if format not in FORMATS:
            raise ConfigError(f"{folder / SIDECAR} names the format {format!r}, which is unknown. Upgrade lowprec.")
    if ours.get("format_version") == _VERSION_WITH_BLOCKS:
        adapter.blocks = _read_blocks(folder / BASE_BLOCKS, adapter.formats)

    parts: dict[str, dict[str, Tensor]] = {}
    for key, stored in load_file(folder / "adapter_model.safetensors").items():
        key = key.removeprefix(_PREFIX)
        tensor = require_finite(f"The adapter {folder}", key, stored.clone())  # not left mapped to the file
        if match := _KEY.fullmatch(key):
            parts.setdefault(match[1], {})[match[2]] = tensor
        elif key.endswith(_TOKEN_ROWS):
            module = key.removesuffix(_TOKEN_ROWS)
            adapter.token_rows[f"{module}.weight"] = TokenRows(_token_ids(config, module), tensor)
        elif not re.search(r"\.(modules_to_save|original_module)\.", key):  # a second copy, which PEFT never reads
            name = re.sub(r"\.(token_adapter|base_layer)(?=\.)", "", key)
            adapter.replaced[name] = tensor
            if any(name.rpartition(".")[0].endswith(module) for module in config.get("modules_to_save") or ()):
                adapter.copies.add(name)
    adapter.updates = dict(read_update(config, module, part) for module, part in parts.items())
    if not (adapter.updates or adapter.replaced or adapter.token_rows):
        raise ValueError("it holds no tensors")
    if config.get("trainable_token_indices") and not adapter.token_rows:
        raise ValueError("it lacks the rows of its trainable_token_indices")
    return adapter


def _token_ids(config: dict[str, Any], module: str) -> list[int]:
    """PEFT takes one list for the embedding, or a list for each layer. A tied head shares the embedding's."""
    ids = config["trainable_token_indices"]
    if isinstance(ids, dict):
        ids = next((each for layer, each in ids.items() if module.endswith(layer)), [*ids.values(), None][0])
    if not ids or not all(type(token) is int and token >= 0 for token in ids):
        raise ValueError(f"trainable_token_indices is {ids}")
    return ids


def write_adapter(
    folder: Path,
    adapter: Adapter,
    dropout: float,
    layout: Layout,
    spellings: list[Callable[[str], str]],
    task: str = "CAUSAL_LM",
) -> None:
    """Write an adapter whose updates share one rank and scale, under each of the `spellings` of a weight's name."""
    updates = {spell(name): update for spell in spellings for name, update in adapter.updates.items()}
    tensors = {_PREFIX + key: matrix.contiguous().clone() for key, matrix in stored_matrices(updates).items()}
    first = next(iter(updates.values()))
    stacks = sorted(name for name, update in updates.items() if update.experts)
    base, revision = split_revision(adapter.base_model)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": base,
        "r": first.rank,
        "lora_alpha": first.scale * first.rank,
        "lora_dropout": 0.0 if stacks else dropout,  # PEFT refuses any on experts
        "target_modules": sorted(name.removesuffix(".weight") for name in updates if name not in stacks),
        "fan_in_fan_out": not layout.transposed.isdisjoint(adapter.updates),
        "bias": "none",
    }
    if revision:
        config["revision"] = revision
    if stacks:
        config["target_parameters"] = stacks
    for spell, (name, rows) in itertools.product(spellings, adapter.token_rows.items()):
        module = spell(name).removesuffix(".weight")
        tensors[f"{_PREFIX}{module}{_TOKEN_ROWS}"] = rows.values.contiguous().clone()
        config.setdefault("trainable_token_indices", {})[module.rpartition(".")[2]] = rows.ids
    folder.mkdir(parents=True, exist_ok=True)
    write_sidecar(folder, adapter.base_format, adapter.formats, bool(adapter.blocks))
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    for name, content in (("adapter_model.safetensors", tensors), (BASE_BLOCKS, adapter.blocks)):
        if content:
            save_file(content, folder / name, {"format": "pt"})
            shutil.copymode(folder / SIDECAR, folder / name)  # safetensors makes its files private
