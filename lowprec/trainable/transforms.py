"""Changes to a model's modules, made before its weights are read: block formats and LoRA."""

import collections
import dis
import functools
import inspect
import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowprec.config.schema import setting
from lowprec.errors import ConfigError
from lowprec.formats import FORMATS, block_format, parse_format
from lowprec.nn.experts import STACKS, LoraStack
from lowprec.nn.lora import LoraLinear
from lowprec.nn.quantized import QuantizedEmbedding, QuantizedLinear
from lowprec.patching.experts import is_experts, our_experts
from lowprec.patching.kinds import embedding_scale, is_linear, is_transposed, matrix_of

_SETUP = re.compile("init|tie_|resize|_embeddings")
# The stack that holds what checkpoints store for each expert under these names.
_JOINED_IN_EXPERTS = dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj") | {"w2": "down_proj"}


@dataclass
class LoraConfig:
    rank: int = setting(8, "The adapter's rank")
    alpha: float | None = setting(None, "Its scale times its rank; by default twice the rank")
    dropout: float = setting(0.0, "Dropout on its input")
    targets: list[str] | None = setting(None, "Module names; by default all linear layers but the head")
    base_format: str | None = setting(None, "QLoRA: the format of the frozen base")
    train_tokens: list[str] | str | None = setting(
        "auto", "Tokens whose embeddings are trained too: auto, none or a list"
    )
    base_method: str | None = setting("auto", "How the base is rounded: gptq or rtn; auto is gptq where it can be")

    def __post_init__(self) -> None:
        if self.rank < 1:
            raise ConfigError(f"lora.rank must be at least 1, not {self.rank}.")
        if self.alpha is not None and not 0 < self.alpha < math.inf:
            raise ConfigError(f"lora.alpha must be above 0, not {self.alpha}.")
        if not 0 <= self.dropout < 1:
            raise ConfigError(f"lora.dropout must be at least 0 and below 1, not {self.dropout}.")
        if self.base_format is not None:
            self.base_format = parse_format(self.base_format, FORMATS)
        method = (self.base_method or "rtn").strip().lower()
        if method not in ("auto", "rtn", "gptq"):
            raise ConfigError(f"lora.base_method must be auto, rtn or gptq, not {self.base_method!r}.")
        self.base_method = None if method == "rtn" else method
        if self.base_method == "gptq" and not self.base_format:
            raise ConfigError("lora.base_method=gptq rounds a QLoRA base. Use --config qlora, or set lora.base_format.")
        tokens = [self.train_tokens] if isinstance(self.train_tokens, str) else self.train_tokens or []
        word = tokens[0].strip().lower() if len(tokens) == 1 else None
        self.train_tokens = "auto" if word == "auto" else [] if word in ("none", "false") else tokens

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank


class Target(NamedTuple):
    """A matrix that LoRA adapts, or with `experts` a stack of that many."""

    weight: str  # its name in the stock model
    outputs: int
    inputs: int
    experts: int = 0

    def update_shapes(self, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of `down` and `up`."""
        count = self.experts or 1
        return (count * rank, self.inputs), (count * self.outputs, rank)


def _adaptable(model: Any) -> dict[str, Target]:
    head, found = model.get_output_embeddings(), {}
    # Updates of their own could not be merged into a weight that several layers share, as Zamba's do.
    users = collections.Counter(id(module.weight) for module in model.modules() if is_linear(module))
    for name, module in model.named_modules():
        if module is not head and is_linear(module) and users[id(module.weight)] == 1:
            found[name] = Target(f"{name}.weight", *matrix_of(module).data.shape)
        elif is_experts(module):
            for stack in STACKS:
                experts, outputs, inputs = getattr(module, stack).shape
                found[f"{name}.{stack}"] = Target(f"{name}.{stack}", outputs, inputs, experts)
    return found


def lora_targets(model: Any, wanted: list[str] | None) -> dict[str, Target]:
    """The linear layers and stacks of experts of a stock model that `wanted` names by their last parts."""
    known = _adaptable(model)

    def is_named(name: str, word: str) -> bool:
        joined = _JOINED_IN_EXPERTS.get(word, word) if known[name].experts else word
        return f".{name}".endswith(f".{joined}")

    chosen = set(known) if wanted is None or wanted == ["all-linear"] else set()
    for word in () if chosen else wanted or [""]:
        if not (found := {name for name in known if is_named(name, word)}):
            kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in known))
            raise ConfigError(f"lora.targets: this model has no linear layer {word!r} to adapt. It has: {kinds}.")
        chosen |= found
    return {name: target for name, target in known.items() if name in chosen}


def layer_holding(weight: str) -> str:
    """The module that computes with a stock model's matrix, once `open_experts` has run."""
    return weight.removesuffix(".weight") if weight.endswith(".weight") else f"{weight}.stacked"


def open_experts(model: Any, weights: Iterable[str]) -> None:
    """Give each stack of experts among `weights` a layer of its own, which can then be rounded or adapted."""
    for name in dict.fromkeys(weight.rpartition(".")[0] for weight in weights if not weight.endswith(".weight")):
        model.set_submodule(name, our_experts(model.get_submodule(name)))


def weights_read_directly(model: Any) -> set[str]:
    """Linear layers' weights that the code around them takes, for its values or its dtype, so must not be blocks."""
    found = set()
    for prefix, module in model.named_modules():
        layers = {name for name, child in module.named_children() if is_linear(child)}
        kind: Any = type(module)
        found |= {f"{prefix}.{name}.weight".lstrip(".") for name in layers and layers & _weights_named_in(kind)}
    return found


@functools.cache
def _weights_named_in(kind: type) -> set[str]:
    """Each X for which a method has `X.weight`, other than those that set a model up."""
    methods = (method for base in kind.__mro__ for name, method in vars(base).items() if not _SETUP.search(name))
    named = set()
    for code in filter(None, (getattr(inspect.unwrap(m), "__code__", None) for m in methods if inspect.isfunction(m))):
        if "weight" in code.co_names:
            attributes = [step.argval if step.opname == "LOAD_ATTR" else None for step in dis.get_instructions(code)]
            named |= {owner for owner, attribute in itertools.pairwise(attributes) if owner and attribute == "weight"}
    return named


def quantize_layers(model: Any, formats: dict[str, str], dtype: torch.dtype, frozen: bool) -> None:
    """Make the layers whose weights `formats` names compute with blocks, which they either store or round to."""
    replacements: dict[int, tuple[nn.Parameter, str]] = {}  # by the stock weight, which tied layers share
    for name, format in formats.items():
        layer = model.get_submodule(layer_holding(name))
        rows, inputs = matrix_of(layer).data.shape
        blocks = torch.empty(rows, block_format(format).row_bytes(inputs), dtype=torch.uint8, device="meta")
        replacements[id(layer.weight)] = nn.Parameter(blocks, requires_grad=False) if frozen else layer.weight, format
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if id(getattr(layer, "weight", None)) not in replacements:
            continue
        weight, format = replacements[id(layer.weight)]
        if (scale := embedding_scale(layer)) is not None:
            model.set_submodule(name, QuantizedEmbedding(weight, format, dtype, scale, layer.padding_idx))
        else:
            model.set_submodule(
                name, QuantizedLinear(weight, getattr(layer, "bias", None), format, is_transposed(layer))
            )


def add_lora(model: Any, targets: dict[str, Target], lora: LoraConfig, dtype: torch.dtype) -> None:
    model.requires_grad_(False)
    for name, target in targets.items():
        down, up = (torch.empty(shape, dtype=dtype, device="meta") for shape in target.update_shapes(lora.rank))
        base, update = model.get_submodule(name), (down, up, lora.scale, lora.dropout)
        model.set_submodule(name, LoraStack(base, *update) if target.experts else LoraLinear(base, matrix_of, *update))


def initial_lora(targets: dict[str, Target], rank: int, seed: int) -> dict[str, Tensor]:
    """As PEFT starts them: `up` is zero, so that training begins from the base model."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, target in targets.items():
        (down, up), bound = target.update_shapes(rank), target.inputs**-0.5
        tensors[f"{name}.down"] = torch.empty(down).uniform_(-bound, bound, generator=generator)
        tensors[f"{name}.up"] = torch.zeros(up)
    return tensors


def last_layers(model: Any, count: int) -> tuple[str, ...]:
    """How the names within the model's last `count` layers begin."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    stacks = [
        name for name, module in model.named_modules() if isinstance(module, nn.ModuleList) and len(module) == depth
    ]
    if not stacks or depth is None:
        raise ConfigError("This model has no plain stack of layers, so train_layers cannot be set.")
    if count > depth:
        raise ConfigError(f"train_layers is {count}, and this model has {depth} layers.")
    return tuple(f"{min(stacks, key=len)}.{number}." for number in range(depth - count, depth))
