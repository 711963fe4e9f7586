"""What must be the same for a run to continue another: the model and data by content, and some settings."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch

from lowprec.data import Examples
from lowprec.errors import ConfigError
from lowprec.models import ModelSource
from lowprec.precision import dtype_name
from lowprec.training.objectives.base import Objective
from lowprec.training.settings import TrainingConfig

_FIXED_KEYS = (
    *("seed", "batch_size", "gradient_accumulation_steps", "max_steps_per_epoch", "shuffle", "clip_grad_norm"),
    *("optimizer", "embedding_optimizer", "lr_scheduler", "lora", "qat"),
)
_REMEDIES = ("optimizer.lr", "clip_grad_norm")  # for a run that diverged, so they may change, with a notice
GIVEN_OBJECTIVE = "objective"  # the key of an objective that is given to `train`, and is no section of the config
_CONTENT = {
    "model": "The model (its weights, config or adapter)",
    "dataset": "The training data (its examples, their tokens or the validation split)",
}


def identify(cfg: TrainingConfig, source: ModelSource, examples: Examples, dtype: torch.dtype) -> dict[str, Any]:
    """Plain values by dotted key. A key that is not set is left out, so keys added later change nothing."""
    identity: dict[str, Any] = {
        "model": source.digest(),
        "dataset": examples.fingerprint,
        "dtype": dtype_name(dtype),
    }
    for key in _FIXED_KEYS:
        value: Any = getattr(cfg, key)
        if dataclasses.is_dataclass(value):
            identity |= _dotted(key, dataclasses.asdict(value))  # type: ignore[arg-type]
        else:
            identity[key] = value
    return _as_stored(identity)


def identify_objective(key: str, objective: Objective) -> dict[str, Any]:
    """The objective's part of the identity, under its section's `key` or `GIVEN_OBJECTIVE`."""
    kind = type(objective).__name__ if key == GIVEN_OBJECTIVE else "on"
    return _as_stored({key: kind} | _dotted(key, objective.identity()))


def _dotted(section: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{section}.{name}": value for name, value in values.items()}


def _as_stored(identity: dict[str, Any]) -> dict[str, Any]:
    """As a checkpoint's JSON gives it back: tuples become lists."""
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


def _described(key: str, now: dict[str, Any], saved: dict[str, Any]) -> str:
    if key in _CONTENT:
        return f"{_CONTENT[key]} has changed"
    return f"{key} was {saved.get(key)} and is now {now.get(key)}"


def require_same(now: dict[str, Any], saved: dict[str, Any], checkpoint: Path, same_step_size: bool) -> list[str]:
    """Refuse to resume another run, and describe the changes that are allowed.

    With `same_step_size`, the examples of a step may be divided in another way.
    """
    free = ("batch_size", "gradient_accumulation_steps") if same_step_size else ()
    changes = {key: _described(key, now, saved) for key in _changes(now, saved) if key not in free}
    if refused := [text for key, text in changes.items() if key not in _REMEDIES]:
        raise ConfigError(
            f"Cannot resume {checkpoint}. {'; '.join(refused)}. Restore that, or start a new run from its weights "
            f"with model={checkpoint} and another output_dir."
        )
    return list(changes.values())
