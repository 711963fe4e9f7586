"""The optimizer's state in safetensors files: one, or under FSDP one for each rank, readable by any number of ranks.

A key is `parameter/name`. Its tensor is that key's pieces in the files, in rank order, joined by rows.
"""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lowprec.optim.base import RoundingOptimizer
from lowprec.optim.shards import first_row, from_rows, is_sharded, local, whole
from lowprec.training.updater import Updater

Numbers = dict[str, dict[str, Any]]  # the state that is not tensors, by parameter


def state_file(rank: int) -> str:
    return f"state/optimizer-{rank:05}.safetensors" if rank else "state/optimizer.safetensors"


def own_state(updater: Updater, rank: int) -> tuple[dict[str, Tensor], Numbers]:
    """This rank's rows of what is divided by rows and, on rank 0, everything else."""
    tensors: dict[str, Tensor] = {}
    numbers: Numbers = {}
    for name, parameter in updater.parameters.items():
        for key, value in updater.optimizer_of(parameter).state.get(parameter, {}).items():
            if not isinstance(value, Tensor):
                numbers.setdefault(name, {})[key] = value
                continue
            by_rows = is_sharded(value) and value.placements[0].is_shard(0)  # type: ignore[attr-defined]
            part = whole(local(value) if by_rows else value)
            if by_rows or rank == 0:
                tensors[f"{name}/{key}"] = part.contiguous()
    return tensors, numbers


def restore_state(updater: Updater, paths: Sequence[Path], numbers: Numbers, other_name: Callable[[str], str]) -> None:
    """Load one parameter's state at a time, and of a sharded one only this rank's rows."""
    with contextlib.ExitStack() as stack:
        holders: dict[str, dict[str, list[Any]]] = {}
        for path in paths:
            file = stack.enter_context(safe_open(path, "pt", backend="pread"))
            for name, _, key in (stored.rpartition("/") for stored in file.offset_keys()):
                holders.setdefault(name, {}).setdefault(key, []).append(file)
        for name, parameter in updater.parameters.items():
            name = name if name in holders else other_name(name)
            saved = {key: _read(files, f"{name}/{key}", parameter) for key, files in holders.get(name, {}).items()}
            saved |= numbers.get(name, {})
            optimizer = updater.optimizer_of(parameter)
            if saved and isinstance(optimizer, RoundingOptimizer):
                optimizer.state[parameter] = optimizer.adopt(parameter, optimizer.param_groups[0], saved)
            elif saved:
                optimizer.state[parameter] = {key: _beside(parameter, value, optimizer) for key, value in saved.items()}


def _read(files: list[Any], key: str, parameter: Tensor) -> Tensor:
    shapes = [file.get_slice(key).get_shape() for file in files]
    if not (is_sharded(parameter) and shapes[0] and sum(shape[0] for shape in shapes) == len(parameter)):
        pieces = [file.get_tensor(key) for file in files]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    pieces, start = [], first_row(parameter)
    stop = start + len(local(parameter))
    for file, (rows, *_) in zip(files, shapes, strict=True):
        if max(start, 0) < min(stop, rows):
            pieces.append(file.get_tensor(key)[max(start, 0) : stop])
        start, stop = start - rows, stop - rows
    return from_rows(parameter, torch.cat(pieces or [files[0].get_tensor(key)[:0]]).to(parameter.device))


def _beside(parameter: Tensor, value: Any, optimizer: torch.optim.Optimizer) -> Any:
    """torch's optimizers keep scalars, such as the step, on the CPU unless they are fused."""
    moves = isinstance(value, Tensor) and (value.ndim > 0 or optimizer.defaults.get("fused"))
    return value.to(parameter.device) if moves else value
