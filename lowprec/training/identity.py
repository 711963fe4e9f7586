"""What must be the same for a run to continue another: the model and data by content, and some settings."""

import dataclasses
import datetime
import json
from pathlib import Path
from typing import Any

import torch

from lowprec.chat.templates import writes_date
from lowprec.data import Examples
from lowprec.data.splits import shuffled_rows
from lowprec.errors import ConfigError
from lowprec.models.source import ModelSource
from lowprec.precision import dtype_name
from lowprec.scoring.scorer import Scorer
from lowprec.training.checkpoints import find_checkpoint
from lowprec.training.objectives.base import Objective
from lowprec.training.settings import TrainingConfig

_FIXED_KEYS = (
    *("seed", "batch_size", "gradient_accumulation_steps", "max_steps_per_epoch", "shuffle", "clip_grad_norm"),
    *("optimizer", "embedding_optimizer", "lr_scheduler", "lora", "qat", "train_layers"),
)
_REMEDIES = ("optimizer.lr", "clip_grad_norm")  # for a run that diverged, so they may change, with a notice
_REWARD_CODE = ".reward_code"  # how an objective's key for a user's file ends
_BASE_METHOD = "lora.base_method"
GIVEN_OBJECTIVE = "objective"  # the key of an objective that is given to `train`, and is no section of the config
_CONTENT = {
    "model": "The model (its weights, config or adapter)",
    "dataset": "The training data (its examples, their tokens or the validation split)",
    "dataset_val": "The held-out data by which keep_best chooses",
    "metric_code": "The file of the metric by which keep_best chooses",
}
# These say how the tokens came about. Only the tokens themselves must be the same.
_DATA_VERSION, _DATA_NOTES = 3, ("data_version", "data_day", "split_version")
_SPLIT_VERSION = 2  # a checkpoint that names none was split by position
_READ_DIFFERENTLY = (
    " If the data is as it was, the cause is that this checkpoint is from an earlier lowprec, which made other tokens "
    'of it: it left out or misread something that is now trained (see "Older checkpoints" in CHANGELOG.md). Then '
    "start that new run, or finish this one with the lowprec that began it."
)


def identify(cfg: TrainingConfig, source: ModelSource, examples: Examples, dtype: torch.dtype) -> dict[str, Any]:
    """Plain values by dotted key. A key that is not set is left out, so keys added later change nothing."""
    identity: dict[str, Any] = {
        "model": source.digest(),
        "dataset": examples.fingerprint,
        "data_version": _DATA_VERSION,
        "split_version": _SPLIT_VERSION,
        "data_day": examples.day and examples.day.isoformat(),
        "dtype": dtype_name(dtype),
    }
    for key in _FIXED_KEYS:
        value: Any = getattr(cfg, key)
        if dataclasses.is_dataclass(value):
            identity |= _dotted(key, dataclasses.asdict(value))  # type: ignore[arg-type]
        else:
            identity[key] = value
    if identity.get("lora.train_tokens") in ("auto", []):  # a checkpoint's adapter says which tokens that came to
        del identity["lora.train_tokens"]
    return _as_stored(identity)


def identify_objective(key: str, objective: Objective) -> dict[str, Any]:
    """The objective's part of the identity, under its section's `key` or `GIVEN_OBJECTIVE`."""
    kind = type(objective).__name__ if key == GIVEN_OBJECTIVE else "on"
    return _as_stored({key: kind} | _dotted(key, objective.identity()))


def identify_best(validation: Examples, scorer: Scorer | None) -> dict[str, Any]:
    """With `keep_best`, later validations are compared with earlier ones, so they must measure the same."""
    scoring = _dotted("generation", scorer.generation_keys) if scorer else {}
    scoring |= {"metric": scorer.metrics[0].name, "metric_code": scorer.metrics[0].code} if scorer else {}
    return _as_stored({"keep_best": True, "dataset_val": validation.fingerprint} | scoring)


def _dotted(section: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{section}.{name}": value for name, value in values.items()}


def _as_stored(identity: dict[str, Any]) -> dict[str, Any]:
    """As a checkpoint's JSON gives it back: tuples become lists."""
    return json.loads(json.dumps({key: value for key, value in identity.items() if value not in (None, {})}))


def chat_template_date(cfg: TrainingConfig, source: ModelSource) -> datetime.date | None:
    """For a chat template that writes the date, the one that it wrote in the run that `cfg` resumes; else None."""
    checkpoint = find_checkpoint(cfg.resume_from_checkpoint, cfg.output_dir) if writes_date(source.tokenizer) else None
    if checkpoint is None:
        return None
    if day := checkpoint.state["identity"].get("data_day"):
        return datetime.date.fromisoformat(day)
    return datetime.date.fromtimestamp(checkpoint.path.stat().st_mtime)  # older ones do not record it


def split_examples(
    cfg: TrainingConfig, source: ModelSource, examples: Examples, fraction: float
) -> tuple[Examples, Examples]:
    """Training and validation examples. A resumed run keeps the kind of split that it began with."""
    checkpoint = find_checkpoint(cfg.resume_from_checkpoint, cfg.output_dir)
    if checkpoint and 0 < fraction < 1 and checkpoint.state["identity"].get("split_version", 1) < _SPLIT_VERSION:
        return examples.divide(shuffled_rows(len(examples.firsts()), fraction, cfg.seed))
    return examples.split(fraction, cfg.seed, source.training_info.run.seen)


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
    if key.endswith(_REWARD_CODE):
        return "A reward's file has changed"
    if key in _CONTENT:
        return f"{_CONTENT[key]} has changed"
    return f"{key} was {saved.get(key)} and is now {now.get(key)}"


def require_same(now: dict[str, Any], saved: dict[str, Any], checkpoint: Path, same_step_size: bool) -> list[str]:
    """Refuse to resume another run, and describe the changes that are allowed.

    With `same_step_size`, the examples of a step may be divided in another way.
    """
    free = ("batch_size", "gradient_accumulation_steps") if same_step_size else ()
    rewards = [key for key in now | saved if key.endswith(_REWARD_CODE)]
    unrecorded = {"metric_code", *rewards} - saved.keys()  # older checkpoints have no digests of such files
    ignored = {*free, *_DATA_NOTES, *unrecorded}
    if "auto" in (now.get(_BASE_METHOD), saved.get(_BASE_METHOD)):  # the checkpoint says what the base is
        ignored.add(_BASE_METHOD)
    changes = {key: _described(key, now, saved) for key in _changes(now, saved) if key not in ignored}
    # A reward may be mended too, unless keep_best would then compare two scales.
    allowed = _REMEDIES if "keep_best" in now else (*_REMEDIES, *rewards)
    if refused := [text for key, text in changes.items() if key not in allowed]:
        is_older = "dataset" in changes and saved.get("data_version", 1) < _DATA_VERSION
        raise ConfigError(
            f"Cannot resume {checkpoint}. {'; '.join(refused)}. Restore that, or start a new run from its weights "
            f"with model={checkpoint} and another output_dir.{_READ_DIFFERENTLY if is_older else ''}"
        )
    return list(changes.values())
