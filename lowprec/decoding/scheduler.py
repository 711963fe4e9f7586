"""Whose prompt an engine computes next, and who gives up a place for it.

Groups take turns, earliest deadline first. A deadline is in proportion to the tokens that the group asks for, on a
clock that counts computed tokens. So a short prompt goes before long ones, and a long one is never passed for good.
"""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from lowprec.decoding.request import Request

_PATIENCE = 64  # a prompt lets later ones pass until this many times its own length has been computed
SHORT_PROMPT = 256  # tokens that are not cached: up to so many may have the spare place


@dataclass(eq=False)
class _Group:
    waiting: collections.deque[Request] = field(default_factory=collections.deque)
    placed: list[Request] = field(default_factory=list)
    prefilling: Request | None = None  # one at a time, so that the others find their prompt cached
    deadline: int = 0
    cost: int | None = None  # of its next prompt, in tokens; None until that has been given a deadline


class Scheduler:
    """`uncached` gives the tokens that a request needs computed. Without a `chunk`, groups only wait in line."""

    def __init__(self, uncached: Callable[[Request], int], chunk: int | None) -> None:
        self._uncached, self._chunk = uncached, chunk
        self._groups: dict[object, _Group] = {}
        self._in_spare_place: Request | None = None
        self._clock = 0

    @property
    def count(self) -> int:
        """Of the requests that have no place."""
        return sum(len(group.waiting) for group in self._groups.values())

    def waiting(self) -> Iterator[Request]:
        return (request for group in self._groups.values() for request in group.waiting)

    def add(self, request: Request) -> None:
        self._groups.setdefault(request.group, _Group()).waiting.append(request)

    def remove(self, request: Request) -> None:
        if (group := self._groups.get(request.group)) is None:
            return
        if request in group.placed:
            self.end_turn(request)
            self._vacate(request, group)
        elif request in group.waiting:
            group.waiting.remove(request)
        if not (group.waiting or group.placed):
            del self._groups[request.group]

    def tick(self, tokens: int) -> None:
        self._clock += tokens

    def end_turn(self, request: Request) -> None:
        """Its prompt has been computed."""
        if (group := self._groups[request.group]).prefilling is request:
            group.prefilling = group.cost = None

    def next_turn(self, places: int) -> tuple[Request | None, Request | None]:
        """The request to prefill, if any, and the one that loses its place to it and waits again, if any."""
        asking = [group for group in self._groups.values() if group.prefilling or group.waiting]
        if not asking:
            return None, None
        for group in asking:
            if group.cost is None and self._chunk:
                group.cost = self._uncached(group.waiting[0])
                group.deadline = max(group.deadline, self._clock) + _PATIENCE * max(group.cost, self._chunk)
        taken = sum(len(group.placed) for group in self._groups.values()) - (self._in_spare_place is not None)
        largest = max(self._groups.values(), key=lambda group: len(group.placed))
        if taken < places:  # a free place goes to a group that has few, or it would only be taken away again
            fewest = min((len(group.placed) for group in asking if not group.prefilling), default=0)
            asking = [group for group in asking if group.prefilling or len(group.placed) <= fewest + 1]
        for group in sorted(asking, key=lambda group: group.deadline):
            if group.prefilling:
                return group.prefilling, None
            if taken < places:
                return self._place(group), None
            if self._chunk and not (self._in_spare_place or group.placed) and (group.cost or 0) <= SHORT_PROMPT:
                self._in_spare_place = self._place(group)
                return self._in_spare_place, None
            if self._chunk and len(largest.placed) > len(group.placed) + 1 and (preempted := self._preempt(largest)):
                return self._place(group), preempted
        return None, None

    def _place(self, group: _Group) -> Request:
        group.placed.append(request := group.waiting.popleft())
        group.prefilling = request
        return request

    def _preempt(self, group: _Group) -> Request | None:
        """The shortest answer, since its tokens may have to be computed again."""
        answers = [request for request in group.placed if request not in (group.prefilling, self._in_spare_place)]
        if request := min(answers, key=lambda request: len(request.tokens), default=None):
            self._vacate(request, group)
            group.waiting.appendleft(request)
        return request

    def _vacate(self, request: Request, group: _Group) -> None:
        group.placed.remove(request)
        if request is self._in_spare_place:
            self._in_spare_place = None
