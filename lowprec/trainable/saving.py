"""Write a trained model as a Hugging Face folder or a PEFT adapter, holding one shard at a time."""

import copy
import itertools
import json
import math
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from lowprec.adapters.peft_folder import Adapter, TokenRows, Update, write_adapter, write_sidecar
from lowprec.chat.stop_tokens import stop_tokens
from lowprec.formats.plan import coarsest
from lowprec.kernels.convert import convert
from lowprec.models.source import ModelSource
from lowprec.models.weights import dense
from lowprec.optim.shards import whole
from lowprec.quant import Blocks, dequantize
from lowprec.trainable.base import Trainable
from lowprec.trainable.blueprint import Blueprint, stored_tensors

_SHARD_BYTES, _MOST_SHARDS = 300_000_000, 64


def _public_name(model: str) -> str:
    """A hub name, or a path that says nothing of this machine above the working folder. The run's record has it all."""
    path = Path(model).expanduser()
    if not path.exists():
        return model
    path, here = path.resolve(), Path.cwd().resolve()
    return f"./{path.relative_to(here).as_posix() if here in path.parents else path.name}"


def trained_adapter(model: Trainable, blueprint: Blueprint) -> Adapter:
    assert blueprint.lora
    tensors, source = stored_tensors(model.model), blueprint.source
    updates = {}
    for name, target in blueprint.targets.items():
        down, up = whole(tensors[f"{name}.down"]), whole(tensors[f"{name}.up"])
        updates[target.weight] = Update(down, up, blueprint.lora.scale, experts=target.experts)
    name = _public_name(source.name)
    tables = blueprint.token_tables if blueprint.tokens else []
    rows = {table: TokenRows(blueprint.tokens, whole(tensors[table.replace(".weight", ".rows")])) for table in tables}
    return Adapter(
        name, updates, {}, blueprint.base_format, blueprint.formats, token_rows=rows, blocks=blueprint.blocks
    )


def _save_tokenizer(folder: Path, tokenizer: Any) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # tokenizers reports a full disk as a plain Exception
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise


def save_adapter(folder: Path, adapter: Adapter, blueprint: Blueprint) -> None:
    assert blueprint.lora
    wrapper = blueprint.source.stored_wrapper
    spellings: list[Callable[[str], str]] = [wrapper.whole_name if wrapper else str]
    if wrapper and wrapper.also_loads_as_text:  # PEFT does not translate between the two classes, so each gets a copy
        spellings.append(str)
    write_adapter(
        folder, adapter, blueprint.lora.dropout, blueprint.source.layout, spellings, blueprint.source.peft_task
    )
    _save_tokenizer(folder, blueprint.source.tokenizer)  # with the template that the adapter learned
    blueprint.source.save_files(folder)
    blueprint.source.training_info.save(folder)


def own_weights(model: Trainable, blueprint: Blueprint) -> Iterator[tuple[str, Tensor]]:
    """The stock model's tensors as this one holds them: no LoRA update, and blocks where it has blocks."""
    tensors = stored_tensors(model.model)
    return ((name, whole(tensors[name])) for name in blueprint.source.layout.shapes)


def lend_weights(model: Trainable, blueprint: Blueprint) -> None:
    """What the other ranks of a sharded model do while one goes through `own_weights`."""
    for _ in own_weights(model, blueprint):
        pass


class Merge:
    """A LoRA model's weights, each merged in fp32 onto the values that it was trained against and rounded once."""

    def __init__(
        self, model: Trainable, blueprint: Blueprint, adapter: Adapter, dtype: torch.dtype, rounding: str = "nearest"
    ) -> None:
        self._model, self._blueprint, self._dtype, self._rounding = model, blueprint, dtype, rounding
        self._adapter = Adapter(adapter.base_model, adapter.updates, token_rows=adapter.token_rows)
        self._lost = self._learned = 0.0

    @property
    def drift(self) -> float:
        """The norm of what rounding changed in the merged weights, relative to that of the adapter's update."""
        return math.sqrt(self._lost / self._learned) if self._learned else 0.0

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.of(name, base, measured=True)) for name, base in own_weights(self._model, self._blueprint))

    def of(self, name: str, base: Tensor, measured: bool = False) -> Tensor:
        """One weight, from the model's own tensor. Only what is `measured` counts in `drift`."""
        source, formats = self._blueprint.source, self._blueprint.formats
        if name not in self._adapter.updates:
            if name in formats:
                base = source.layout.as_stored(name, dequantize(Blocks(formats[name], base), self._dtype))
            return self._adapter.with_token_rows(name, base)
        base = dense(source, name, Blocks(formats[name], base)) if name in formats else base.float()
        exact = self._adapter.merge(name, base, source.layout)
        if self._rounding == "stochastic":
            rounded = convert(exact, self._dtype, rounding="stochastic", seed=zlib.crc32(name.encode()))
        else:
            rounded = exact.to(self._dtype)
        if measured:
            self._learned += float(torch.dist(exact, base)) ** 2
            self._lost += float(exact.sub_(rounded).norm()) ** 2 if rounded is not exact else 0.0
        return rounded


def shard_bytes(source: ModelSource, dtype: torch.dtype) -> int:
    """The size past which a shard is written out."""
    return max(_SHARD_BYTES, source.parameter_count * dtype.itemsize // _MOST_SHARDS)


def save_folder(
    folder: Path, model: Trainable, blueprint: Blueprint, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype
) -> None:
    """Write `weights` with the config and tokenizer, as `from_pretrained` reads them."""
    folder.mkdir(parents=True, exist_ok=True)
    source = blueprint.source
    limit = shard_bytes(source, dtype)
    spare = source.stored.spare_tensors()  # they go back as they came
    shards: list[list[str]] = []
    total = 0
    for shard in _in_shards(itertools.chain(weights, spare), limit):
        own = {name: shard.pop(name) for name in list(shard) if name in source.layout.shapes}
        shard |= _as_stored(own, model.model, source)
        save_file(shard, folder / f"shard-{len(shards)}", {"format": "pt"})
        shards.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        own.clear()
        shard.clear()
    _name_shards(folder, shards, total)
    _save_description(folder, model.model, blueprint, dtype)


def _in_shards(weights: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, weight in weights:
        module = name.rpartition(".")[0]  # a module's tensors may be converted together, so they stay together
        if sum(t.nbytes for t in shard.values()) > limit and not next(reversed(shard)).startswith(f"{module}."):
            yield shard
            shard = {}
        shard[name] = weight
    yield shard


def _as_stored(tensors: dict[str, Tensor], model: Any, source: ModelSource) -> dict[str, Tensor]:
    """Published checkpoints store some tensors, such as experts, otherwise than transformers holds them."""
    if wrapper := source.stored_wrapper:
        model, tensors = wrapper.model, {wrapper.whole_name(name): tensor for name, tensor in tensors.items()}
        model._weight_conversions = source.stored.wrapper_rules
    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, tensors).items()}


def _name_shards(folder: Path, shards: list[list[str]], total: int) -> None:
    count = len(shards)
    places: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
        (folder / f"shard-{index}").replace(folder / file)
        places |= dict.fromkeys(names, file)
    if count > 1:
        index_text = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
        (folder / "model.safetensors.index.json").write_text(index_text + "\n", encoding="utf-8")


def _save_description(folder: Path, model: Any, blueprint: Blueprint, dtype: torch.dtype) -> None:
    source = blueprint.source
    config, generation = copy.deepcopy(source.config), copy.deepcopy(source.generation_config)
    config.dtype, config.architectures = source.loads_in or dtype, [type(model).__name__]
    if wrapper := source.stored_wrapper:
        config = wrapper.config_around(source.config, dtype)
        for file in source.weight_files()[0].parent.glob("*processor_config.json"):  # how images and sound are prepared
            shutil.copyfile(file, folder / file.name)
    elif model.is_remote_code():
        custom_object_save(model, folder, config=config)
    if generation is not None:
        # The model has learned to end its turn with the template's token, which the original may not list.
        generation.eos_token_id = stop_tokens(source.tokenizer, generation) or None
        generation.to_json_file(folder / "generation_config.json")
    source.save_files(folder)
    _save_tokenizer(folder, source.tokenizer)
    source.training_info.save(folder)
    if not blueprint.lora and (formats := source.started_in):  # the weights stay near those blocks' levels
        write_sidecar(folder, coarsest(formats.values()), formats)
    config.save_pretrained(folder)
    for file in folder.glob("*.safetensors"):  # safetensors makes its files private
        shutil.copymode(folder / "config.json", file)
