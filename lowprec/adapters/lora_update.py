"""One low-rank update, and how PEFT stores it."""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowprec.adapters.peft_config import is_named, is_target
from lowprec.nn.experts import STACKS

_PEFT_RANK = 8  # its default
_NESTED = ".base_layer"  # PEFT wraps a module once for each of its parameters that it adapts, the first innermost


@dataclass
class Update:
    """`scale * up @ down`, with a row for each output. `magnitude` is DoRA's length of each row.

    For a stack of `experts`, each has a `down` and an `up` of its own, which lie one above another.
    """

    down: Tensor
    up: Tensor
    scale: float
    magnitude: Tensor | None = None
    embedding: bool = False
    experts: int = 0

    @property
    def rank(self) -> int:
        return self.up.shape[1]

    def added_to(self, rows: Tensor) -> Tensor:
        down, up = self.down.to(rows), self.up.to(rows)
        if self.experts:
            stacks = (each.unflatten(0, (self.experts, -1)) for each in (rows, up, down))
            return torch.baddbmm(*stacks, alpha=self.scale).flatten(0, 1)
        rows = torch.addmm(rows, up, down, alpha=self.scale)
        if self.magnitude is not None:
            rows *= self.magnitude.to(rows)[:, None] / rows.norm(dim=1, keepdim=True)
        return rows


def _by_pattern(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    return next((value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def read_update(config: dict[str, Any], module: str, part: dict[str, Tensor]) -> tuple[str, Update]:
    """The name of a weight and its update, from the tensors that PEFT stored for `module`."""
    owner, parameters = module.replace(_NESTED, ""), config.get("target_parameters") or []
    own = [f"{owner}.{stack}" for stack in STACKS] if owner.endswith(".experts") else []
    stacks = [stack for stack in own if is_named(stack, parameters)]
    if stacks and module.count(_NESTED) < len(stacks):
        weight = key = stacks[-1 - module.count(_NESTED)]
    elif is_named(f"{module}.weight", parameters):
        weight = key = f"{module}.weight"
    # With ensure_weight_tying, PEFT also stores a tied head's update, which is no target of its own.
    elif is_target(config, module) or config.get("ensure_weight_tying"):
        weight, key = f"{module}.weight", module
    else:
        raise ValueError(f"it has tensors for {module}, which its config does not adapt")

    kind = "embedding_" if "embedding_A" in part else ""
    down, up, magnitude = part[f"{kind}A"], part[f"{kind}B"], part.get("magnitude_vector")
    rank = _by_pattern(config.get("rank_pattern"), key, config.get("r", _PEFT_RANK))
    experts = len(down) // rank if weight in stacks and rank > 0 else 0
    if down.ndim != 2 or up.ndim != 2 or not up.shape[1] == len(down) == rank * (experts or 1) > 0:
        raise ValueError(f"the two matrices of {module} are not of rank {rank}")
    if (None if magnitude is None else magnitude.shape) != ((len(up),) if config.get("use_dora") else None):
        raise ValueError(f"the magnitudes of {module} do not agree with use_dora")
    alpha = _by_pattern(config.get("alpha_pattern"), key, config["lora_alpha"])
    if not math.isfinite(alpha):
        raise ValueError(f"lora_alpha is {alpha}")
    if experts:  # PEFT has them as [outputs, rank, experts]
        up = up.unflatten(1, (rank, experts)).permute(2, 0, 1).flatten(0, 1).contiguous()
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return weight, Update(down, up, scale, magnitude, bool(kind), experts)


def stored_matrices(updates: dict[str, Update]) -> dict[str, Tensor]:
    """The tensors that PEFT stores for `updates`, which go by their weights' names."""
    tensors: dict[str, Tensor] = {}
    for weight, update in updates.items():
        (module, _, parameter), up = weight.rpartition("."), update.up
        if update.experts:
            later = STACKS[STACKS.index(parameter) + 1 :]
            module += _NESTED * sum(f"{module}.{stack}" in updates for stack in later)
            up = up.unflatten(0, (update.experts, -1)).permute(1, 2, 0).flatten(1)
        tensors |= {f"{module}.lora_A.weight": update.down, f"{module}.lora_B.weight": up}
    return tensors
