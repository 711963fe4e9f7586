"""Checkpoints: a model or adapter folder with the run's state beside it. docs/checkpoints.md gives the format."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from lowprec.errors import ConfigError
from lowprec.models.assemble import Blueprint
from lowprec.models.causal_lm import CausalLM
from lowprec.models.save import own_weights, save_adapter, save_folder, trained_adapter
from lowprec.notices import notice
from lowprec.optim.base import RoundingOptimizer
from lowprec.optim.shards import whole
from lowprec.training.storage import flush_to_disk, remove, staging
from lowprec.training.updater import Updater

FORMAT_VERSION = 1
_STATE, _OPTIMIZER = "state/state.json", "state/optimizer.safetensors"


class DamagedCheckpoint(ConfigError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            state = json.loads((path / _STATE).read_bytes())
            if state["format_version"] > FORMAT_VERSION:
                raise ConfigError(
                    f"The checkpoint {path} was written by a newer lowprec. Upgrade lowprec to resume it."
                )
            for name, size in state["files"].items():
                if (found := (path / name).stat().st_size) != size:
                    raise DamagedCheckpoint(
                        f"The checkpoint {path} is damaged: {name} has {found:,} of {size:,} bytes."
                    )
        except OSError as error:
            raise DamagedCheckpoint(f"{path} is not a whole checkpoint: {error.filename} cannot be read.") from None
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {_STATE} is incomplete.") from None
        return cls(path, state)

    def restore(self, updater: Updater) -> None:
        """Load the optimizer's and the loss scaler's state, one parameter at a time."""
        optimizer = updater.optimizer
        with safe_open(self.path / _OPTIMIZER, "pt", backend="pread") as file:
            keys: dict[str, list[str]] = {}
            for key in file.offset_keys():
                keys.setdefault(key.rpartition("/")[0], []).append(key)
            for name, parameter in updater.parameters.items():
                saved = {key.rpartition("/")[2]: file.get_tensor(key) for key in keys.get(name, ())}
                saved |= self.state["optimizer"].get(name, {})
                if saved and isinstance(optimizer, RoundingOptimizer):
                    optimizer.state[parameter] = optimizer.adopt(parameter, optimizer.param_groups[0], saved)
                elif saved:
                    optimizer.state[parameter] = {
                        key: _beside(parameter, value, optimizer) for key, value in saved.items()
                    }
        if updater.scaler:
            updater.scaler.load_state_dict(self.state["loss_scaler"])


def _beside(parameter: Tensor, value: Any, optimizer: torch.optim.Optimizer) -> Any:
    """torch's optimizers keep scalars, such as the step, on the CPU unless they are fused."""
    moves = isinstance(value, Tensor) and (value.ndim > 0 or optimizer.defaults.get("fused"))
    return value.to(parameter.device) if moves else value


def _by_step(folder: Path) -> list[tuple[int, Path]]:
    found = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return sorted((int(match[1]), folder / match[0]) for match in found if match)


def find_checkpoint(setting: bool | str, output_dir: str | None) -> Checkpoint | None:
    """The checkpoint that `resume_from_checkpoint` means: the one named, or a run's latest whole one."""
    if not setting:
        return None
    if setting is True and output_dir is None:
        raise ConfigError("resume_from_checkpoint=true needs the output_dir of the run to continue. Set it.")
    path = Path(str(output_dir if setting is True else setting)).expanduser()
    candidates = _by_step(path / "checkpoints") or _by_step(path)
    if not candidates and setting is True:
        return None
    damage = ""
    for candidate in [candidate for _, candidate in reversed(candidates)] or [path]:
        try:
            checkpoint = Checkpoint.open(candidate)
        except DamagedCheckpoint as error:
            damage = damage or str(error)
            continue
        if damage:
            notice(f"{damage} Using {candidate} instead.")
        return checkpoint
    raise ConfigError(f"{damage} Name a whole one, or start again without resume_from_checkpoint.")


def save_checkpoint(
    folder: Path,
    model: CausalLM,
    blueprint: Blueprint,
    updater: Updater,
    dtype: torch.dtype,
    state: dict[str, Any],
    keep: int,
) -> Path:
    """Write `folder/step-N`, then remove all but the last `keep` up to it."""
    target = folder / f"step-{state['step']:06}"
    tensors: dict[str, Tensor] = {}
    numbers: dict[str, dict[str, Any]] = {}
    for name, parameter in updater.parameters.items():
        for key, value in updater.optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor):
                tensors[f"{name}/{key}"] = whole(value).contiguous()
            else:
                numbers.setdefault(name, {})[key] = value
    with staging(folder, f"the checkpoint of step {state['step']}") as stage:
        if blueprint.lora:
            save_adapter(stage, trained_adapter(model, blueprint), blueprint)
        else:
            save_folder(stage, model, blueprint, own_weights(model, blueprint), dtype)
        (stage / _STATE).parent.mkdir()
        save_file(tensors, stage / _OPTIMIZER)
        files = {path.relative_to(stage).as_posix(): path.stat().st_size for path in stage.rglob("*") if path.is_file()}
        scaler = updater.scaler.state_dict() if updater.scaler else None
        state = {"format_version": FORMAT_VERSION, "files": files, "optimizer": numbers, "loss_scaler": scaler, **state}
        (stage / _STATE).write_text(json.dumps(state), encoding="utf-8")
        flush_to_disk(stage)
        remove(target)
        stage.rename(target)
    for path in [path for step, path in _by_step(folder) if step <= state["step"]][: -max(keep, 1)]:
        remove(path)
    return target
