"""Rotary position embedding: how far each pair of a head's values turns from one position to the next.

The steps round as transformers' do, so that both give the same angles to the bit.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

ORIGINAL_CONTEXT = "original_max_position_embeddings"
DEFAULT_BASE = 10000.0  # of a file that states none


@dataclass(frozen=True)
class Rotary:
    speeds: tuple[float, ...]  # radians a position, for each pair; value i is paired with value i + len(speeds)
    magnitude: float = 1.0  # multiplies the cosines and sines
    # In a text of more than `switch` tokens, every position turns at `long_speeds` instead.
    switch: int | None = None
    long_speeds: tuple[float, ...] = ()
    # Queries are multiplied by 1 + growth * log(1 + position // period).
    growth: float = 0.0
    period: int = 0

    @property
    def rotary_dim(self) -> int:
        """How many of a head's values are rotated. The rest stay as they are."""
        return 2 * len(self.speeds)

    @property
    def columns(self) -> int:
        return self.rotary_dim + 1 if self.growth else self.rotary_dim

    def angles(self, positions: int, long: bool = False) -> Tensor:
        """fp32 [positions, columns]: the cosines, then the sines, then the queries' factor if there is one."""
        speeds = self.long_speeds if long and self.switch else self.speeds
        places = torch.arange(positions, dtype=torch.float32, device="cpu")
        turns = places[:, None] * torch.tensor(speeds, dtype=torch.float32, device="cpu")
        factors = [1 + self.growth * (places[:, None] // self.period).log1p()] if self.growth else []
        return torch.cat([turns.cos() * self.magnitude, turns.sin() * self.magnitude, *factors], dim=-1)


Parameters = Mapping[str, Any]  # a config's `rope_parameters`


def _periods(rope: Parameters, rotary_dim: int) -> Tensor:
    """Positions for each radian, before any scaling."""
    return rope["rope_theta"] ** (torch.arange(0, rotary_dim, 2, dtype=torch.float32, device="cpu") / rotary_dim)


def _floats(speeds: Tensor) -> tuple[float, ...]:
    return tuple(speeds.tolist())


def stretch(rope: Parameters, context: int) -> float:
    """How many times its original context the model was extended to."""
    return rope.get("factor") or context / rope[ORIGINAL_CONTEXT]


def _plain(rope: Parameters, rotary_dim: int, context: int) -> Rotary:
    return Rotary(_floats(1.0 / _periods(rope, rotary_dim)))


def _linear(rope: Parameters, rotary_dim: int, context: int) -> Rotary:
    return Rotary(_floats(1.0 / _periods(rope, rotary_dim) / rope["factor"]))


def _proportional(rope: Parameters, rotary_dim: int, context: int) -> Rotary:
    """The slow pairs stand still."""
    speeds = 1.0 / _periods(rope, rotary_dim) / rope.get("factor", 1.0)
    speeds[int(rope.get("partial_rotary_factor", 1.0) * rotary_dim // 2) :] = 0
    return Rotary(_floats(speeds))


def _llama3(rope: Parameters, rotary_dim: int, context: int) -> Rotary:
    """Slow pairs are stretched, fast ones are kept, and those between are blended."""
    speeds, factor, original = 1.0 / _periods(rope, rotary_dim), rope["factor"], rope[ORIGINAL_CONTEXT]
    few_turns, many_turns = rope["low_freq_factor"], rope["high_freq_factor"]  # within the original context
    wavelengths = 2 * math.pi / speeds
    kept = (original / wavelengths - few_turns) / (many_turns - few_turns)
    blended = (1 - kept) * speeds / factor + kept * speeds
    blended = blended.where(wavelengths >= original / many_turns, speeds)
    return Rotary(_floats(blended.where(wavelengths <= original / few_turns, speeds / factor)))


def stretched_context(rope: Parameters, context: int) -> int:
    """Users turn YaRN on by adding its factor to a config, and leave the stated context as it was."""
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return context
    return max(context, int(rope["factor"] * rope.get(ORIGINAL_CONTEXT, context)))


def _yarn(rope: Parameters, rotary_dim: int, context: int) -> Rotary:
    """As Llama 3's, but blended by the pair's index, and with longer vectors (Peng et al., 2023)."""
    periods, factor = _periods(rope, rotary_dim), stretch(rope, context)

    def pair_with(turns: float) -> float:
        return (
            rotary_dim * math.log(rope[ORIGINAL_CONTEXT] / (turns * 2 * math.pi)) / (2 * math.log(rope["rope_theta"]))
        )

    def growth(weight: float) -> float:
        return 0.1 * weight * math.log(factor) + 1 if factor > 1 else 1.0

    first, last = pair_with(rope.get("beta_fast") or 32), pair_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    pairs = torch.arange(rotary_dim // 2, dtype=torch.float32, device="cpu")
    kept = 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
    speeds = 1.0 / (factor * periods) * (1 - kept) + 1.0 / periods * kept
    magnitude = growth(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = growth(rope["mscale"]) / growth(rope["mscale_all_dim"])
    return Rotary(_floats(speeds), rope.get("attention_factor") or magnitude)


def _longrope(rope: Parameters, rotary_dim: int, context: int) -> Rotary:
    """Each pair has a factor of its own, and another for long texts."""
    periods, factor, original = _periods(rope, rotary_dim), stretch(rope, context), rope[ORIGINAL_CONTEXT]
    short, long = (_floats(1.0 / (periods.new_tensor(rope[key]) * periods)) for key in ("short_factor", "long_factor"))
    magnitude = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
    return Rotary(short, rope.get("attention_factor") or magnitude, longrope_threshold(rope, context), long)


def longrope_threshold(rope: Parameters, context: int) -> int | None:
    """The length past which longrope turns every position differently, so that the keys cached before are stale."""
    switches = rope.get("rope_type") == "longrope" and rope[ORIGINAL_CONTEXT] < context
    return rope[ORIGINAL_CONTEXT] if switches else None


# By `rope_type`: from the parameters, the values that turn, and the context.
SCALINGS: dict[str, Callable[[Parameters, int, int], Rotary]] = {
    "default": _plain,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
