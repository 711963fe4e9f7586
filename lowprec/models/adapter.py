"""LoRA adapters in PEFT's folder format: reading, writing and merging into a base weight."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lowprec.errors import ConfigError
from lowprec.models.skeleton import Layout
from lowprec.quant import dequantize, quantize

_PREFIX = "base_model.model."
_KEY = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_SIDECAR, _VERSION = "lowprec.json", 1  # beside PEFT's config, since PEFT warns of keys that it does not know
# PEFT settings under which the adapter is more than an update to the stored base weights.
_REFUSED = (
    "layer_replication",
    "alora_invocation_tokens",
    "target_parameters",
    "use_qalora",
    "lora_bias",
    "trainable_token_indices",
)


@dataclass
class Update:
    """`scale * up @ down`, with a row for each output. `magnitude` is DoRA's length of each row."""

    down: Tensor
    up: Tensor
    scale: float
    magnitude: Tensor | None = None
    embedding: bool = False


@dataclass
class Adapter:
    base_model: str
    updates: dict[str, Update]  # by the name of the weight
    replaced: dict[str, Tensor] = field(default_factory=dict)  # tensors that were trained whole
    base_format: str | None = None
    formats: dict[str, str] = field(default_factory=dict)  # of each weight that was quantized in training
    folder: Path | None = None

    def check(self, layout: Layout) -> None:
        """Refuse a base model that this adapter does not fit."""
        for name in (*self.replaced, *self.updates):
            self._check_shape(name, layout)
            if len(layout.aliases[name]) > 1:  # PEFT leaves the other uses alone, and a merge would change them too
                raise ConfigError(
                    f"The adapter {self.folder} changes {name} but not {layout.aliases[name][1]}, which this model "
                    "ties to it. Save a copy of the model with the two untied (tie_word_embeddings=false), and use it."
                )

    def _check_shape(self, name: str, layout: Layout) -> None:
        if update := self.updates.get(name):
            product = torch.empty(len(update.up), update.down.shape[1], device="meta")
            shape = tuple(self._by_output(name, product, layout).shape)
        else:
            shape = tuple(self.replaced[name].shape)
        if layout.shapes.get(name) != shape:
            there = layout.shapes.get(name)
            found = f"which is {there} there" if there else "which it lacks or ties to another"
            raise ConfigError(
                f"The adapter {self.folder} does not fit this model: it changes {name} {shape}, {found}. "
                f"It was trained on {self.base_model}."
            )

    def _by_output(self, name: str, tensor: Tensor, layout: Layout) -> Tensor:
        """To PEFT, an embedding is a layer with an input for each token."""
        is_embedding = name in self.updates and self.updates[name].embedding
        return tensor.T if is_embedding else layout.by_output(name, tensor)

    def changes(self, name: str) -> bool:
        return name in self.replaced or name in self.formats or name in self.updates

    def merge(self, name: str, weight: Tensor, layout: Layout) -> Tensor:
        """A tensor that the adapter `changes`, as the adapted model computes with it, in fp32."""
        if name in self.replaced:
            return self.replaced[name]
        rows = self._by_output(name, weight, layout)
        rows = dequantize(quantize(rows, self.formats[name])) if name in self.formats else rows.float()
        if update := self.updates.get(name):
            rows = torch.addmm(rows, update.up.to(rows), update.down.to(rows), alpha=update.scale)
            if update.magnitude is not None:
                rows *= update.magnitude.to(rows)[:, None] / rows.norm(dim=1, keepdim=True)
        return self._by_output(name, rows, layout).contiguous()


def _by_pattern(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    return next((value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def read_adapter(folder: str | Path) -> Adapter:
    folder = Path(folder)
    try:
        return _read(folder)
    except ConfigError:
        raise
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError, re.error) as error:
        raise ConfigError(
            f"Cannot read the adapter in {folder} ({type(error).__name__}: {error}). "
            "It needs a whole adapter_config.json and adapter_model.safetensors."
        ) from None


def read_sidecar(folder: Path) -> dict[str, Any]:
    """What lowprec recorded about an adapter; nothing for PEFT's own."""
    return json.loads((folder / _SIDECAR).read_bytes()) if (folder / _SIDECAR).exists() else {}


def _read(folder: Path) -> Adapter:
    config, ours = json.loads((folder / "adapter_config.json").read_bytes()), read_sidecar(folder)
    if ours.get("format_version", _VERSION) > _VERSION:
        raise ConfigError(f"The adapter in {folder} was written by a newer lowprec. Upgrade lowprec to use it.")
    refused = [key for key in _REFUSED if config.get(key)]
    if re.match("pissa|olora|loftq|corda|lora_ga", str(config.get("init_lora_weights"))):
        refused.append("init_lora_weights")
    if refused or config["peft_type"] != "LORA":
        key = refused[0] if refused else "peft_type"
        raise ConfigError(f"The adapter in {folder} uses {key}={config[key]}. Merge it with PEFT, and use the result.")

    adapter = Adapter(config.get("base_model_name_or_path") or "", {}, folder=folder)
    adapter.base_format, adapter.formats = ours.get("base_format"), ours.get("grids", {})
    parts: dict[str, dict[str, Tensor]] = {}
    for key, stored in load_file(folder / "adapter_model.safetensors").items():
        key, tensor = key.removeprefix(_PREFIX), stored.clone()  # not left mapped to a file that may be replaced
        if match := _KEY.fullmatch(key):
            parts.setdefault(match[1], {})[match[2]] = tensor
        else:
            adapter.replaced[key.replace(".base_layer.", ".")] = tensor
    for module, part in parts.items():
        kind = "embedding_" if "embedding_A" in part else ""
        down, up = part[f"{kind}A"], part[f"{kind}B"]
        if down.ndim != 2 or up.ndim != 2 or up.shape[1] != len(down):
            raise ValueError(f"the two matrices of {module} do not match")
        alpha = _by_pattern(config.get("alpha_pattern"), module, config["lora_alpha"])
        scale = alpha / (math.sqrt(len(down)) if config.get("use_rslora") else len(down))
        adapter.updates[f"{module}.weight"] = Update(down, up, scale, part.get("magnitude_vector"), bool(kind))
        adapter.replaced.pop(f"{module}.weight", None)  # PEFT stores a targeted embedding's frozen base too
    return adapter


def write_adapter(folder: Path, adapter: Adapter, dropout: float, layout: Layout) -> None:
    """Write an adapter whose updates share one rank and scale."""
    modules = {name.removesuffix(".weight"): update for name, update in adapter.updates.items()}
    tensors = {
        f"{_PREFIX}{module}.lora_{letter}.weight": matrix.contiguous()
        for module, update in modules.items()
        for letter, matrix in (("A", update.down), ("B", update.up))
    }
    first = next(iter(modules.values()))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base_model,
        "r": len(first.down),
        "lora_alpha": first.scale * len(first.down),
        "lora_dropout": dropout,
        "target_modules": sorted(modules),
        "fan_in_fan_out": not layout.transposed.isdisjoint(adapter.updates),
        "bias": "none",
    }
    ours = {"format_version": _VERSION, "base_format": adapter.base_format, "grids": adapter.formats}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    for name, content in ((_SIDECAR, ours), ("adapter_config.json", config)):
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
