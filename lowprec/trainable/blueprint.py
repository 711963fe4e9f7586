"""Build a model for training: transform the empty modules, then fill them one tensor at a time."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.adapters.peft_folder import Adapter, read_adapter
from lowprec.errors import ConfigError
from lowprec.formats.plan import coarsest, only_blocks
from lowprec.models.load import empty_model
from lowprec.models.source import ModelSource
from lowprec.models.weights import dense, weight_reader
from lowprec.models.with_adapter import in_text_names
from lowprec.notices import notice, notice_once
from lowprec.optim.shards import shard_like
from lowprec.patching.accelerate import accelerate
from lowprec.quant import quantize
from lowprec.shell import quoted
from lowprec.trainable.base import Trainable
from lowprec.trainable.causal_lm import CausalLM
from lowprec.trainable.encoder import Encoder
from lowprec.trainable.train_tokens import add_token_rows, named_tokens, never_learned, token_layers
from lowprec.trainable.transforms import (
    LoraConfig,
    Target,
    add_lora,
    initial_lora,
    last_layers,
    lora_targets,
    open_experts,
    quantize_layers,
    weights_read_directly,
)

USUAL_BASE_FORMAT = "iq4_nl"
TRAINABLES: dict[str, type[Trainable]] = {"causal_lm": CausalLM, "encoder": Encoder}  # by `ModelSource.kind`


def stored_name(name: str) -> str:
    """A tensor's name without what LoRA's wrapper and a stack of experts add."""
    return name.replace(".base_layer.", ".").removesuffix(".stacked.weight")


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """The transformers model's tensors by their stock names. Tied ones come once, by their first."""
    tensors: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensors.setdefault(id(tensor), (stored_name(name), tensor))
    return dict(tensors.values())


class Blueprint:
    """What will be trained, and how each weight is stored. Making one checks the settings against the model."""

    def __init__(
        self,
        source: ModelSource,
        lora: LoraConfig | None = None,
        qat_format: str | None = None,
        train_layers: int | None = None,
    ) -> None:
        self.source, self.lora, self.qat_format = source, lora, qat_format
        self.continued: Adapter | None = None
        self.targets: dict[str, Target] = {}
        self.formats: dict[str, str] = {}
        self.base_format = lora.base_format if lora else None
        self.blocks: dict[str, Tensor] = {}  # the bytes of the weights that GPTQ has rounded
        self.tokens: list[int] = []  # whose rows are trained beside the adapter
        stock = empty_model(source, torch.float32)
        self.trainable = TRAINABLES[source.kind]
        self._head: dict[str, torch.Size] = {}
        self.can_recompute: bool = self.trainable.recomputes_by_itself or stock.supports_gradient_checkpointing
        self._trained_layers = last_layers(stock, train_layers) if train_layers else None  # as their names begin
        if qat_format:
            self.formats = only_blocks(source.layout.plan(qat_format))
        if lora:
            self.targets = lora_targets(stock, lora.targets)
            if self._trained_layers:
                self.targets = {
                    name: each for name, each in self.targets.items() if name.startswith(self._trained_layers)
                }
                if not self.targets:
                    raise ConfigError("lora.targets names nothing in the last train_layers layers. Change one of them.")
            # An adapter is trained further, not merged: a new one on top would have no stored base to be applied to.
            self.continued, self.source = source.adapter, dataclasses.replace(source, adapter=None)
            if self.continued:
                self._check_continued(self.continued, lora)
            self._token_layers = token_layers(stock)
            listed = named_tokens(source, lora.train_tokens) if isinstance(lora.train_tokens, list) else []
            self._train_tokens([*listed, *(self.continued.tokens if self.continued else ())])
            if self.base_format:
                # An adapted layer decodes its blocks for such a reader.
                exposed = weights_read_directly(stock) - self.adapted
                planned, aliases = only_blocks(source.layout.plan(self.base_format)), source.layout.aliases
                self.formats = {name: format for name, format in planned.items() if exposed.isdisjoint(aliases[name])}
            if self.continued and self.continued.formats and self.continued.base_format == self.base_format:
                self._take_base_of(self.continued)
            if (stored := self._stored_formats()) and not self.blocks:  # a GGUF's blocks are used as they are
                asked, self.base_format = self.base_format, coarsest(stored.values())
                if asked == USUAL_BASE_FORMAT:  # which --config qlora sets, whatever the model
                    notice_once(f"The base is {source.name} with the blocks that it has.")
                elif asked and asked != self.base_format and self.formats != stored:
                    notice_once(f"lora.base_format={asked} is not used: {source.name} keeps the blocks that it has.")
                self.formats = stored

    def _take_base_of(self, adapter: Adapter) -> None:
        """The base that it has learned to fit. Its blocks are copied, since its folder may be removed."""
        self.formats, self.blocks = adapter.formats, {name: data.clone() for name, data in adapter.blocks.items()}

    @property
    def adapted(self) -> set[str]:
        """The weights that LoRA adapts."""
        return {target.weight for target in self.targets.values()}

    def _leave_experts_as(self, adapter: Adapter) -> None:
        """An adapter that is trained further may have none for the experts, though this run's targets cover them."""
        self.targets = {
            name: target for name, target in self.targets.items() if not target.experts or name in adapter.updates
        }

    def _train_tokens(self, ids: list[int]) -> None:
        if ids and not self._token_layers:
            raise ConfigError("This model's embedding or head is of its own kind. Set lora.train_tokens=none.")
        self.tokens = sorted(set(ids))

    @property
    def token_tables(self) -> list[str]:
        """The stored weights that have a row for each token: the embedding's, and the head's unless it is tied."""
        return [name for layer in self._token_layers if (name := f"{layer}.weight") in self.source.layout.shapes]

    def settle(self, used: Iterable[int], checkpoint: Path | None) -> None:
        """Make the choice of `lora.train_tokens=auto`, which needs the weights. A resumed run keeps all its choices."""
        if self.lora and checkpoint:
            adapter = self._adapter_of(checkpoint)
            self._train_tokens(adapter.tokens)
            self._leave_experts_as(adapter)
            self._take_base_of(adapter)
        elif self.lora and self.lora.train_tokens == "auto" and self._token_layers and not self._trained_layers:
            if found := never_learned(self.source, self.token_tables, used):
                names = ", ".join(self.source.tokenizer.convert_ids_to_tokens(found))
                notice(f"The base model never learned {names}, so their rows are trained too (lora.train_tokens).")
            self._train_tokens([*self.tokens, *found])

    def _stored_formats(self) -> dict[str, str]:
        """The weights that the source holds as blocks, and whose layers can read them so."""
        readable = only_blocks(self.source.layout.plan("q8_0"))
        return {name: format for name, format in self.source.stored_formats.items() if name in readable}

    def keep_blocks(self, format: str | None = None) -> None:
        """Leave a GGUF's blocks undecoded, and round the other matrices to `format` if one is given."""
        rounded = only_blocks(self.source.layout.plan(format)) if format else {}
        self.formats = rounded | self._stored_formats()

    def _check_continued(self, adapter: Adapter, lora: LoraConfig) -> None:
        updates = adapter.updates.values()
        sizes = {(update.rank, update.scale) for update in updates}
        if adapter.replaced or len(sizes) != 1 or any(u.magnitude is not None or u.embedding for u in updates):
            raise ConfigError(
                f"The adapter {adapter.folder} is more than LoRA of one rank on linear layers, so it cannot be "
                "trained further. Give a merged model as model=, or use --config full, which merges it."
            )
        [(rank, scale)] = sizes
        self._leave_experts_as(adapter)
        same_targets = adapter.updates.keys() == self.adapted
        if not (same_targets and rank == lora.rank and math.isclose(scale, lora.scale)):
            targets = ",".join(sorted({name.removesuffix(".weight").rpartition(".")[2] for name in adapter.updates}))
            raise ConfigError(
                f"The adapter {adapter.folder} has another rank, alpha or targets than this run's lora section. "
                f"To train it further, set lora.rank={rank} lora.alpha={scale * rank:.12g} "
                f"{quoted(f'lora.targets=[{targets}]')}."
            )
        self.base_format = self.base_format or adapter.base_format

    def empty(self, dtype: torch.dtype) -> Any:
        """The transformed transformers model, with its parameters on the meta device."""
        model = empty_model(self.source, dtype)
        open_experts(model, [*self.formats, *self.adapted])
        quantize_layers(model, self.formats, dtype, frozen=not self.qat_format)
        if self.lora:
            add_lora(model, self.targets, self.lora, dtype)
        elif self._trained_layers:
            for name, parameter in model.named_parameters():
                if not name.startswith(self._trained_layers):
                    parameter.requires_grad_(False)
        if self.tokens:
            widths = [self.source.layout.shapes[name][1] for name in self.token_tables]
            embedding, head = self._token_layers
            add_token_rows(model, {embedding: widths[0], head: widths[-1]}, self.tokens, dtype)
        self._head = self.trainable.add_head(model, self.source, dtype)
        return model

    def build(
        self,
        device: torch.device,
        dtype: torch.dtype,
        seed: int = 0,
        checkpoint: Path | None = None,
        before_loading: Callable[[Trainable], None] | None = None,
    ) -> Trainable:
        """The model on `device`, with the trained tensors of `checkpoint` if one is given."""
        model = self.trainable.of(accelerate(self.empty(dtype)), self.source, device)
        if before_loading:
            before_loading(model)
        self.fill(model.model, device, seed, checkpoint)
        model.calibrate()
        return model

    def fill(self, model: Any, device: torch.device, seed: int = 0, checkpoint: Path | None = None) -> Any:
        """Read the weights into a model from `empty`."""
        read = self._reader(device, seed, checkpoint)
        slots: dict[int, list[str]] = {}
        for name, tensor in (tensors := model.state_dict(keep_vars=True)).items():
            slots.setdefault(id(tensor), []).append(name)
        for names in slots.values():
            empty = tensors[names[0]]
            value = shard_like(empty, read(stored_name(names[0])).to(empty.dtype), device)
            if isinstance(empty, nn.Parameter):
                value = nn.Parameter(value, empty.requires_grad)
            for name in names:
                module, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(module), attribute, value)
        return model.to(device)

    def _adapter_of(self, checkpoint: Path) -> Adapter:
        return in_text_names(read_adapter(checkpoint), self.source.wrapper)

    def _reader(self, device: torch.device, seed: int, checkpoint: Path | None) -> Callable[[str], Tensor]:
        source = self.source
        lora: dict[str, Tensor] = {}
        adapter = None
        if self.lora and (adapter := self._adapter_of(checkpoint) if checkpoint else self.continued):
            for name, target in self.targets.items():
                update = adapter.updates[target.weight]
                lora |= {f"{name}.down": update.down, f"{name}.up": update.up}
        elif self.lora:
            lora = initial_lora(self.targets, self.lora.rank, seed)
        elif checkpoint:
            source = source.with_weights_of(checkpoint)
        read_stored = weight_reader(source, blocks=True)

        def read(name: str) -> Tensor:
            if name in lora:
                return lora.pop(name)
            if name in self._head:
                return torch.zeros(self._head[name])
            if name in self.blocks:
                return self.blocks[name]
            if self.tokens and (table := name.removesuffix(".rows") + ".weight") in self.token_tables:
                rows = dense(source, table, read_stored(table))
                return (adapter.with_token_rows(table, rows) if adapter else rows)[self.tokens]
            weight = read_stored(name)
            if self.qat_format or name not in self.formats:
                return dense(source, name, weight)
            if isinstance(weight, Tensor):
                weight = quantize(source.layout.by_output(name, weight.to(device)), self.formats[name])
            return weight.data

        return read
