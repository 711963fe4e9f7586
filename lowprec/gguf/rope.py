"""A config's rope parameters as GGUF's keys and tensors, and back."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lowprec.architectures.base import Architecture, Inexpressible, Values
from lowprec.architectures.rotary import DEFAULT_BASE, ORIGINAL_CONTEXT, stretch

# Tensors that divide each pair's speed: at any length, or up to and beyond the original context.
ROPE_TENSORS = _ALWAYS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_TYPE, _FACTOR, _MAGNITUDE = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"
_ORIGINAL = "rope.scaling.original_context_length"
_STANDING = 1e30  # divides the speed of a pair that does not turn
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale_all_dim": None}


def describe_rope(family: Architecture, values: Values) -> tuple[Values, dict[str, Tensor]]:
    rope = values["rope_parameters"]
    kind, rotary = rope["rope_type"], family.rotary_from(rope, values)
    if kind not in family.rope_types:
        raise Inexpressible(f"{kind} rope scaling")
    keys: Values = {"rope.dimension_count": rotary.rotary_dim, "rope.freq_base": float(rope["rope_theta"])}
    if kind == "default":
        return keys, {}
    if kind == "linear":
        return keys | {_TYPE: kind, _FACTOR: float(rope["factor"])}, {}
    if kind == "proportional":
        moves = torch.tensor(rotary.speeds) > 0
        return keys, {_ALWAYS: torch.where(moves, float(rope.get("factor", 1.0)), _STANDING).float()}
    keys[_ORIGINAL] = rope[ORIGINAL_CONTEXT]
    if kind == "yarn":
        if odd := [key for key, usual in _YARN_DEFAULTS.items() if rope.get(key) not in (None, usual)]:
            raise Inexpressible(f"yarn rope scaling with its own {odd[0]}")
        return keys | {_TYPE: kind, _FACTOR: float(stretch(rope, values["max_position_embeddings"]))}, {}
    if kind == "llama3":
        exponents = torch.arange(0, rotary.rotary_dim, 2, dtype=torch.float64) / rotary.rotary_dim
        unscaled = rope["rope_theta"] ** -exponents
        return keys, {_ALWAYS: (unscaled / torch.tensor(rotary.speeds, dtype=torch.float64)).float()}
    if kind == "longrope":
        short, long = (torch.tensor(rope[key], dtype=torch.float32) for key in ("short_factor", "long_factor"))
        return keys | {_MAGNITUDE: float(rotary.magnitude)}, {_SHORT: short, _LONG: long}
    raise Inexpressible(f"{kind} rope scaling")


def read_rope(family: Architecture, keys: Values, tensors: Mapping[str, Tensor], values: Values) -> Values:
    context, head_width = values["max_position_embeddings"], values["head_dim"]
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", DEFAULT_BASE)}
    if (rotary_dim := keys.get("rope.dimension_count", head_width)) != head_width:
        if rotary_dim not in range(2, head_width, 2):
            raise ValueError(f"it rotates {rotary_dim} of a head's {head_width} values")
        rope["partial_rotary_factor"] = rotary_dim / head_width
    original = keys.get(_ORIGINAL) or context
    if "proportional" in family.rope_types:
        return rope | _proportional(tensors[_ALWAYS])
    if tensors:
        if _ALWAYS in tensors:  # Llama 3's scaling is stored only as its effect: the same factors at every length
            short, long, original = tensors[_ALWAYS], tensors[_ALWAYS], context
        else:
            short, long = tensors[_SHORT], tensors[_LONG]
        return rope | {
            "rope_type": "longrope",
            "short_factor": short.tolist(),
            "long_factor": long.tolist(),
            "factor": context / original,
            "attention_factor": keys.get(_MAGNITUDE, 1.0),
            ORIGINAL_CONTEXT: original,
        }
    kind, factor = keys.get(_TYPE, "linear"), keys.get(_FACTOR, keys.get("rope.scale_linear"))
    if kind == "none" or factor in (None, 0, 1):
        return rope
    return rope | {"rope_type": kind, "factor": factor} | ({ORIGINAL_CONTEXT: original} if kind == "yarn" else {})


def _proportional(divisors: Tensor) -> Values:
    moving, factor = int((divisors < _STANDING / 2).sum()), float(divisors[0])
    if not moving or (divisors[:moving] != factor).any():
        raise ValueError("its rope_freqs are not those of proportional scaling")
    return {"rope_type": "proportional", "partial_rotary_factor": moving / len(divisors), "factor": factor}
