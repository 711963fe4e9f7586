"""What must be the same for a run to continue another: the model and data by content, and some settings."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from lowprec.data import Examples
from lowprec.errors import ConfigError
from lowprec.models import ModelSource
from lowprec.notices import notice
from lowprec.precision import dtype_name
from lowprec.training.settings import TrainingConfig
from lowprec.training.storage import file_digest

_FIXED_KEYS = (
    *("seed", "batch_size", "gradient_accumulation_steps", "max_steps_per_epoch", "shuffle", "clip_grad_norm"),
    *("optimizer", "embedding_optimizer", "lr_scheduler", "lora", "qat"),
)
_REMEDIES = ("optimizer.lr", "clip_grad_norm")  # for a run that diverged, so they may change, with a notice
_CONTENT = {
    "model": "The model (its weights, config or adapter)",
    "dataset": "The training data (its examples, their tokens or the validation split)",
}


def _model_digest(source: ModelSource) -> str:
    files = list(source.weight_files())
    files += [path for path in [files[0].parent / "config.json"] if path.exists() and files[0].suffix != ".gguf"]
    if source.adapter and source.adapter.folder:
        files += sorted(source.adapter.folder.glob("adapter_*"))
    return hashlib.sha256("".join(map(file_digest, files)).encode()).hexdigest()


def identify(cfg: TrainingConfig, source: ModelSource, examples: Examples, dtype: torch.dtype) -> dict[str, Any]:
    """Plain values by dotted key. A key that is not set is left out, so keys added later change nothing."""
    identity: dict[str, Any] = {
        "model": _model_digest(source),
        "dataset": examples.fingerprint,
        "dtype": dtype_name(dtype),
    }
    for key in _FIXED_KEYS:
        value = getattr(cfg, key)
        section = dataclasses.asdict(value) if dataclasses.is_dataclass(value) else None  # type: ignore[arg-type]
        identity |= {key: value} if section is None else {f"{key}.{name}": item for name, item in section.items()}
    return json.loads(json.dumps({key: value for key, value in identity.items() if value not in (None, {})}))


def _changes(now: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    return [key for key in now | saved if now.get(key) != saved.get(key)]


def require_agreement(identities: list[dict[str, Any]]) -> None:
    """Refuse ranks that were started with different files or settings."""
    for rank, identity in enumerate(identities):
        if keys := _changes(identity, identities[0]):
            remedy = ", and one LOWPREC_ISA" if "kernels" in keys else ""
            raise ConfigError(
                f"Rank {rank} differs from rank 0 in: {', '.join(keys)}. "
                f"Give every machine the same config, model and data, one shared output_dir{remedy}."
            )


def require_same(now: dict[str, Any], saved: dict[str, Any], checkpoint: Path, same_step_size: bool) -> None:
    """With `same_step_size`, the examples of a step may be divided in another way."""
    changes = {
        key: f"{_CONTENT[key]} has changed"
        if key in _CONTENT
        else f"{key} was {saved.get(key)} and is now {now.get(key)}"
        for key in _changes(now, saved)
        if not (same_step_size and key in ("batch_size", "gradient_accumulation_steps"))
    }
    if refused := [text for key, text in changes.items() if key not in _REMEDIES]:
        raise ConfigError(
            f"Cannot resume {checkpoint}. {'; '.join(refused)}. Restore that, or start a new run from its weights "
            f"with model={checkpoint} and another output_dir."
        )
    for text in changes.values():
        notice(f"Since the checkpoint, {text}.")
