"""Divide examples among ranks and passes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from lowprec.distributed.world import World
from lowprec.notices import shows_bars
from lowprec.precision.kinds import kind_of
from lowprec.trainable.base import Trainable
from lowprec.trainable.prefixes import common_opening, depth_first
from lowprec.training.objectives.base import Selection

_WORTH_A_PASS_TOGETHER = 32  # shared tokens; for fewer, passes of even sizes matter more
_SORTED_AT_ONCE = 4096  # groups of a validation, whose tokens are then in memory


class Pass(NamedTuple):
    """Examples that go through the model together."""

    indices: list[int]
    share: int  # of its loss that counts: 1, or 0 for a pass that a rank runs only to keep in step with the others


def with_progress(passes: list[Pass], title: str = "Evaluating") -> Iterator[Pass]:
    total = sum(len(each.indices) for each in passes)
    with tqdm(total=total, desc=title, unit="example", leave=False, delay=1, disable=not shows_bars()) as bar:
        for each in passes:
            yield each
            bar.update(len(each.indices))


def token_budget(device: torch.device, asked: int | None = None, saves_memory: bool = True) -> int:
    """The most tokens that one pass computes."""
    kind = kind_of(device)
    return asked or (kind.lean_pass_tokens if saves_memory else kind.pass_tokens)


def room_with_prefix(budget: int, prefix: int) -> int:
    """The budget of a pass whose examples all begin with `prefix` tokens, which must leave room for the rest."""
    return max(budget, prefix + min(prefix, budget))


def split_passes(indices: Sequence[int], lengths: np.ndarray, budget: int) -> list[list[int]]:
    """Few, even passes within `budget` tokens. Nothing is ever cut, so what is longer has a pass to itself."""
    longest_first = sorted(indices, key=lambda index: -lengths[index])
    alone = [[index] for index in longest_first if lengths[index] >= budget]
    rest = longest_first[len(alone) :]
    fewest_passes = math.ceil(int(lengths[rest].sum()) / budget)
    passes: list[list[int]] = [[] for _ in range(fewest_passes)]
    sizes = [0] * len(passes)
    for index in rest:
        lightest = sizes.index(min(sizes))
        if sizes[lightest] + lengths[index] > budget:
            lightest = len(passes)
            passes.append([])
            sizes.append(0)
        passes[lightest].append(index)
        sizes[lightest] += int(lengths[index])
    return [*alone, *passes]


def _deal(lengths: np.ndarray, ranks: int) -> list[list[int]]:
    """A share of the indices for each rank, with about as many tokens in each."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    sizes = [0] * ranks
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        lightest = sizes.index(min(sizes))
        shares[lightest].append(index)
        sizes[lightest] += int(lengths[index])
    return shares


class _Bundle(NamedTuple):
    """Groups that go into one pass."""

    groups: list[int]
    size: int  # the tokens to compute, at most
    prefix: int  # with how many tokens all begin


class Groups:
    """A selection's examples in the groups that stay together, which are what ranks and passes divide."""

    def __init__(self, selection: Selection, group_size: int, share_prefixes: bool = False) -> None:
        self._examples, self._shares = selection.examples, share_prefixes
        self._members = np.reshape(selection.indices, (-1, group_size))
        self._lengths = selection.examples.lengths[self._members].sum(1)
        self.tokens = int(self._lengths.sum())

    def training_passes(self, budget: int, world: World) -> list[Pass]:
        """This rank's passes, evened out, since every rank waits for the slowest at each step."""
        shares = _deal(self._lengths, world.size)
        return self._in_lockstep([self._evened(share, budget) for share in shares], world.rank)

    def evaluation_passes(self, budget: int, world: World) -> list[Pass]:
        """This rank's passes, each filled in turn: with examples that begin alike, or else in their order."""
        groups = range(len(self._members))
        parts = (groups[start : start + _SORTED_AT_ONCE] for start in groups[::_SORTED_AT_ONCE])
        passes = [bundle.groups for part in parts for bundle in _bundled(self._in_order(part), budget, 0)]
        return self._in_lockstep([passes[rank :: world.size] for rank in range(world.size)], world.rank)

    def batch(self, indices: Sequence[int], model: Trainable) -> Any:
        return model.pack(self._examples, indices, self._shares)

    def _evened(self, groups: list[int], budget: int) -> list[list[int]]:
        if not self._shares or len(groups) < 2:
            return split_passes(groups, self._lengths, budget)
        ordered = self._in_order(groups)
        prefix = min(shared for _, shared in ordered[1:])
        bundles = list(_bundled(ordered, budget, prefix + _WORTH_A_PASS_TOGETHER))
        # Every pass computes the common prefix once. A bundle that is nothing else still needs a pass.
        sizes = np.array([max(1, bundle.size - prefix) for bundle in bundles])
        passes = split_passes(range(len(bundles)), sizes, room_with_prefix(budget, prefix) - prefix)
        return [[group for place in places for group in bundles[place].groups] for places in passes]

    def _in_order(self, groups: Sequence[int]) -> list[tuple[_Bundle, int]]:
        """Each group by itself, next to those that begin like it, with the tokens that it shares with the last."""
        if not self._shares:
            return [(_Bundle([group], int(self._lengths[group]), 0), 0) for group in groups]
        bundles, openings = [], []
        for group in groups:
            members = [self._examples[index].input_ids.numpy() for index in self._members[group]]
            openings.append(common_opening(members))
            bundles.append(
                _Bundle([group], int(self._lengths[group]) - sum(depth_first(members)[1]), len(openings[-1]))
            )
        return [(bundles[place], shared) for place, shared in zip(*depth_first(openings), strict=True)]

    def _in_lockstep(self, passes_by_rank: list[list[list[int]]], rank: int) -> list[Pass]:
        """All ranks must run as many passes, so one with too few first runs the shortest group for nothing."""
        own = [Pass(self._members[groups].flatten().tolist(), share=1) for groups in passes_by_rank[rank]]
        spare = Pass(self._members[self._lengths.argmin()].tolist(), share=0)
        missing = max(map(len, passes_by_rank)) - len(own)
        return [spare] * missing + own


def _bundled(ordered: list[tuple[_Bundle, int]], budget: int, least_shared: int) -> Iterator[_Bundle]:
    """Join neighbours that share at least that many tokens, for as long as they fit a pass."""
    current, _ = ordered[0]
    for following, shared in ordered[1:]:
        size, prefix = current.size + following.size - shared, min(current.prefix, shared)
        if shared >= least_shared and size <= room_with_prefix(budget, prefix):
            current = _Bundle(current.groups + following.groups, size, prefix)
        else:
            yield current
            current = following
    yield current
