"""From the states of a text's tokens to one embedding, as sentence-transformers' files describe it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.encoders.batch import PackedTexts
from lowprec.errors import ConfigError
from lowprec.kernels.dispatch import wide

MODES = ("mean", "cls", "max", "lasttoken")  # sentence-transformers' names
# Its older files have a flag for each mode.
OLD_FLAGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}


@dataclass(frozen=True)
class Pooling:
    mode: str = "mean"
    normalize: bool = False
    include_prompt: bool = True

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ConfigError(f"lowprec has no pooling by {self.mode}. Use a model with one of: {', '.join(MODES)}.")

    @classmethod
    def from_folder(cls, folder: Path) -> "Pooling":
        """A plain transformers folder has the mean, as in sentence-transformers."""
        if not (folder / "modules.json").exists():
            return cls()
        modules = json.loads((folder / "modules.json").read_bytes())
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        if list(paths) not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise ConfigError(
                f"{folder} has the modules {', '.join(paths)}. lowprec computes Transformer, Pooling and Normalize. "
                "Use another encoder."
            )
        return cls.from_config(
            json.loads((folder / paths["Pooling"] / "config.json").read_bytes()), "Normalize" in paths
        )

    @classmethod
    def from_config(cls, config: dict[str, Any], normalize: bool) -> "Pooling":
        """From the config.json of a Pooling module."""
        flags = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
        modes = config.get("pooling_mode") or [OLD_FLAGS.get(flag, flag) for flag in flags] or "mean"
        mode = modes if isinstance(modes, str) else " and ".join(modes)
        return cls(mode, normalize, config.get("include_prompt", True))

    def __call__(self, states: Tensor, texts: PackedTexts) -> Tensor:
        """fp32 [texts, width] from [tokens, width]."""
        skipped = torch.zeros_like(texts.lengths) if self.include_prompt else texts.prompt_lengths
        if self.mode in ("cls", "lasttoken"):
            places = texts.starts + (skipped if self.mode == "cls" else texts.lengths - 1)
            pooled = wide(F.embedding(places.to(states.device), states))
        else:
            places = (texts.positions >= skipped.repeat_interleave(texts.lengths)).nonzero().flatten()
            counts = texts.lengths - skipped
            # Unlike index_add, this sums in a fixed order on every device.
            offsets = (counts.cumsum(0) - counts).to(states.device)
            pooled = F.embedding_bag(places.to(states.device), wide(states), offsets, mode=self.mode)
        return F.normalize(pooled, dim=1) if self.normalize else pooled
