"""Spend a file's bytes on the matrices where they save the most KL divergence."""

import re
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from lowprec.compression.updates import rounds_back, tuned_formats
from lowprec.errors import ConfigError
from lowprec.export.files import file_sizes
from lowprec.formats.plan import worth_trying
from lowprec.models.source import ModelSource

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?) *([kmgt]i?|)b?")
_STEPS = 1 << 17  # into which the spare bytes are divided. A matrix wastes less than one.


def parse_size(text: str | int) -> int:
    """The bytes of a size such as 92MB or 1.5GiB."""
    if not (found := _SIZE.fullmatch(str(text).strip().lower())):
        raise ConfigError(f"quantizer.max_size must be a size such as 92MB or 1.5GB, not {text!r}.")
    return int(Fraction(found[1]) * _UNITS[found[2]])


def _off_the_base(formats: list[str], base: str | None) -> list[str]:
    """Without those that would erase a fine-tune's update. Q4_0 stands in for IQ4_NL, which is as large."""
    return [
        "q4_0" if format == "iq4_nl" and rounds_back(base, format) else format
        for format in formats
        if format == "iq4_nl" or not rounds_back(base, format)
    ]


class Budget:
    """Making one refuses a `max_size` that no choice of formats meets."""

    def __init__(self, source: ModelSource, max_size: str | int) -> None:
        tuned = tuned_formats(source)
        self.candidates = {
            name: _off_the_base(worth_trying(matrix), tuned.get(name))
            for name, matrix in source.layout.matrices.items()
        }
        self._fixed, self._sizes = file_sizes(source, self.candidates)
        self._room = parse_size(max_size) - self._fixed
        smallest = sum(min(sizes.values()) for sizes in self._sizes.values())
        self.fits_all = self._room >= sum(max(sizes.values()) for sizes in self._sizes.values())
        if self._room < smallest:
            needed = self._fixed + smallest
            raise ConfigError(
                f"quantizer.max_size={max_size} cannot be met. The smallest file of {source.name} has {needed:,} "
                f"bytes: use quantizer.max_size={-(-needed // 10**5) / 10:.1f}MB or more."
            )

    def spend(self, losses: Mapping[str, Mapping[str, float]]) -> dict[str, str]:
        """Each matrix's format."""
        return least_loss(self._sizes, losses, self._room)


def least_loss(
    sizes: Mapping[str, Mapping[str, int]], losses: Mapping[str, Mapping[str, float]], room: int
) -> dict[str, str]:
    """An option for each name, with sizes that fit `room` and the least sum of losses, by dynamic programming."""
    spare = room - sum(min(options.values()) for options in sizes.values())
    step = max(1, -(-spare // _STEPS))
    best = np.zeros(spare // step + 1)  # the least loss of the names so far, within each number of steps
    costs, choices = {}, {}
    for name, options in sizes.items():
        costs[name] = [-(-(size - min(options.values())) // step) for size in options.values()]
        totals = np.full((len(options), len(best)), np.inf)
        for total, option, cost in zip(totals, options, costs[name], strict=True):
            total[cost:] = best[: max(0, len(best) - cost)] + losses[name][option]
        best, choices[name] = totals.min(0), totals.argmin(0).astype(np.uint8)

    chosen, left = {}, len(best) - 1
    for name in reversed(choices):
        index = int(choices[name][left])
        chosen[name] = list(sizes[name])[index]
        left -= costs[name][index]
    return chosen
