"""Checkpoints: a model or adapter folder with the run's state beside it. docs/checkpoints.md gives the format."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from lowprec.config.output import Output
from lowprec.distributed.world import World
from lowprec.errors import ConfigError
from lowprec.models.wrapper import Wrapper
from lowprec.notices import notice
from lowprec.optim.shards import is_sharded
from lowprec.storage import file_digest, ignore_in_uploads, link_or_copy, publish, remove, staging, writing
from lowprec.trainable.base import Trainable
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.saving import lend_weights, own_weights, save_adapter, save_folder, trained_adapter
from lowprec.training.optimizer_state import own_state, restore_state, state_file
from lowprec.training.updater import Updater

FORMAT_VERSION = 1
_STATE = "state/state.json"
_OBJECTIVE_STATE = "state/objective.safetensors"
_BEST_WEIGHTS = "state/best.safetensors"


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
            for name, digest in state["files"].items():
                if file_digest(path / name) != digest:
                    raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {name} was cut short or changed.")
        except OSError as error:
            raise DamagedCheckpoint(f"{path} is not a whole checkpoint: {error.filename} cannot be read.") from None
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {_STATE} is incomplete.") from None
        return cls(path, state)

    def restore(self, updater: Updater, wrapper: Wrapper | None) -> None:
        """Load the optimizer's and the loss scaler's state."""
        paths = [self.path / state_file(rank) for rank in range(self.state.get("shards", 1))]
        # The first release trained some wrappers, such as Gemma 3n, under the whole model's names.
        restore_state(updater, paths, self.state["optimizer"], wrapper.whole_name if wrapper else str)
        if updater.scaler:
            updater.scaler.load_state_dict(self.state["loss_scaler"])

    @property
    def best_weights(self) -> Path:
        """Of a run with `keep_best`: the trained tensors at its best validation so far."""
        return self.path / _BEST_WEIGHTS

    def objective_state(self) -> dict[str, torch.Tensor]:
        """What the objective asked to keep."""
        return load_file(self.path / _OBJECTIVE_STATE) if _OBJECTIVE_STATE in self.state["files"] else {}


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


def set_aside_later(output: Output, step: int) -> None:
    """A run that goes on from `step` abandons what its folder holds of later ones, which must not pass for its own."""
    later = [path for number, path in _by_step(output.path / "checkpoints") if number > step]
    if not later and _reported_steps(output.path) <= step:
        return
    # The result goes first: if this is cut short, the later checkpoints that remain make the next run finish it.
    folder = output.set_aside([*output.result_files(), *output.path.glob("metrics.jsonl"), *later])
    notice(f"What {output.path} held of steps after {step} is now in {folder}.")


def _reported_steps(folder: Path) -> int:
    try:
        return int(json.loads((folder / "report.json").read_bytes())["steps"])
    except (OSError, ValueError, KeyError, TypeError):
        return 0


def save_checkpoint(
    folder: Path,
    model: Trainable,
    blueprint: Blueprint,
    updater: Updater,
    dtype: torch.dtype,
    state: dict[str, Any],
    objective_state: dict[str, torch.Tensor],
    keep: int,
    world: World,
    best_weights: Path | None = None,
) -> None:
    """Write `folder/step-N`, then remove all but the last `keep` up to it. Every rank calls it."""
    target, what = folder / f"step-{state['step']:06}", f"the checkpoint of step {state['step']}"
    sharded = any(is_sharded(parameter) for parameter in updater.parameters.values())
    if not (world.is_main or sharded):
        return
    writers = world if sharded else World()
    tensors, numbers = own_state(updater, world.rank)
    adapter = trained_adapter(model, blueprint) if blueprint.lora else None
    if not world.is_main:
        if adapter is None:
            lend_weights(model, blueprint)
        stage = folder / writers.broadcast(None)
        with writing(folder, what):
            save_file(tensors, stage / state_file(world.rank))
        writers.barrier()
        return
    with staging(folder, what) as stage:
        if adapter:
            save_adapter(stage, adapter, blueprint)
        else:
            save_folder(stage, model, blueprint, own_weights(model, blueprint), dtype)
        (stage / _STATE).parent.mkdir()
        blueprint.source.training_info.run.save((stage / _STATE).parent)
        writers.broadcast(stage.name)
        save_file(tensors, stage / state_file(0))
        if objective_state:
            save_file({name: kept.contiguous() for name, kept in objective_state.items()}, stage / _OBJECTIVE_STATE)
        if best_weights:
            link_or_copy(best_weights, stage / _BEST_WEIGHTS)
        writers.barrier()
        state = {"shards": writers.size, **state}
        files = {path.relative_to(stage).as_posix(): file_digest(path) for path in stage.rglob("*") if path.is_file()}
        scaler = updater.scaler.state_dict() if updater.scaler else None
        state = {"format_version": FORMAT_VERSION, "files": files, "optimizer": numbers, "loss_scaler": scaler, **state}
        ignore_in_uploads(stage, ["state"])
        (stage / _STATE).write_text(json.dumps(state), encoding="utf-8")
        publish(stage, target)
    for path in [path for step, path in _by_step(folder) if step <= state["step"]][: -max(keep, 1)]:
        remove(path)
