"""Find the assistant's turns in a rendered conversation, for templates that do not mark them.

A turn runs from the end of the generation prompt through its end-of-turn token. Most templates only ever append, so
rendering a conversation's beginning gives both places. Some rewrite earlier text once more follows, as Qwen3 drops
old reasoning. There we find the neighbouring messages by marking them, and look for the turn in the gap between.
"""

import contextlib
import re
from collections.abc import Callable, Iterable
from os.path import commonprefix

from lowprec.chat.messages import Message, is_answer

Render = Callable[[list[Message], bool], str]  # from messages, and whether to add the generation prompt
Span = tuple[int, int]

_PROBE = [{"role": role, "content": f"probe{number}text"} for number, role in enumerate(["user", "assistant"] * 2)]
_CALL = {"id": "probecall", "type": "function", "function": {"name": "probe", "arguments": {"key": "probevalue"}}}
_CALL_PROBE: list[Message] = [
    _PROBE[0],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "proberesult", "tool_call_id": "probecall", "name": "probe"},
]
_MARK = "lowprecMARK"


def _attempt(render: Render, messages: list[Message], generation_prompt: bool) -> str | None:
    """None where the template, which may raise anything, rejects a part of a conversation that it takes whole."""
    with contextlib.suppress(Exception):
        return render(messages, generation_prompt)
    return None


def _edge(messages: list[Message], index: int, whole: str, render: Render, at_end: bool) -> int | None:
    """Where in `whole` the text of a message starts or ends; None if it is not written."""
    content = messages[index]["content"]
    place = len(content.rstrip()) if at_end else len(content) - len(content.lstrip())
    marked = messages[index] | {"content": content[:place] + _MARK + content[place:]}
    text = _attempt(render, [*messages[:index], marked, *messages[index + 1 :]], False) or ""
    before, found, after = text.partition(_MARK)
    if found and whole.startswith(before):
        return len(before)
    return len(whole) - len(after) if found and whole.endswith(after) else None


def _next_message(messages: list[Message], index: int, whole: str, render: Render, after: int) -> int:
    """Where in `whole` the first text of a later message starts. A system message may have been moved to the top."""
    edges = (_edge(messages, later, whole, render, at_end=False) for later in range(index + 1, len(messages)))
    return next((edge for edge in edges if edge is not None and edge > after), len(whole))


def _following(text: str, before: str) -> str:
    """What follows the end of `before` in `text`. Their starts may differ, so ever less of that end is looked for."""
    for length in (256, 64, 16, 4):
        if before and before[-length:] in text:
            return text.rpartition(before[-length:])[2]
    return ""


def _whole_tags(shared: str, text: str) -> str:
    """`shared`, the start of `text`, without a tag that it cuts in two: `<think>` and `</think>` share a `<`."""
    opened = re.search(r"<[^<>\s]*\Z", shared)
    return shared[: opened.start()] if opened and len(shared) < len(text) else shared


class TurnFinder:
    """Knows how one template opens and closes an answer."""

    def __init__(self, render: Render, control_tokens: Iterable[str], eos: str | None) -> None:
        """Learn that from made-up conversations."""
        self._tokens = tuple(token for token in (*control_tokens, eos) if token and token.strip())
        parts = re.split(r"probe\dtext", render(_PROBE, False))
        if len(parts) != len(_PROBE) + 1:
            raise ValueError("it does not write each message's text once")
        between, after = parts[2], parts[4]
        if eos and eos in between and eos in after:  # it may follow another closing token, and must be trained
            self.end_token = earlier = eos
        else:
            self.end_token, earlier = self._first_token(after), self._first_token(between)
        self._trailer = after.partition(self.end_token)[2] if self.end_token else ""
        end_of_call = self._end_of_call(render)
        self._ends = {self.end_token, earlier, end_of_call} - {""}
        # Where the two differ, the earlier end is no stop: gpt-oss also writes it between reasoning and answer.
        self.stops = [token for token in (self.end_token or earlier, end_of_call) if token]
        opening = render(_PROBE[:1], True).rpartition("probe0text")[2]
        shared = commonprefix([opening, parts[1]])
        self._header = _whole_tags(shared, opening)[self._after_last_end(shared) :].lstrip()

    def _first_token(self, text: str) -> str:
        found = [token for token in self._tokens if token in text]
        return min(found, key=lambda token: (text.index(token), -len(token)), default="")

    def _after_last_end(self, text: str) -> int:
        return max((text.rindex(end) + len(end) for end in self._ends if end in text), default=0)

    def _end_of_call(self, render: Render) -> str:
        """The token that hands over to a tool, which may be one of its own."""
        called, answered = _attempt(render, _CALL_PROBE[:2], False), _attempt(render, _CALL_PROBE, False)
        if called is None or answered is None or "probevalue" not in called:
            return ""
        if not self.end_token:
            closing = called.rpartition("probevalue")[2]
            return self._first_token(answered.rpartition("probevalue")[2].removeprefix(closing))
        called = called.removesuffix(self._trailer).rstrip()
        return max((token for token in self._tokens if called.endswith(token)), key=len, default="")

    def is_closed(self, answer: str) -> bool:
        """Whether the text of an answer finishes with a token that can end it."""
        return answer.rstrip().endswith(self._tokens)

    def spans(self, messages: list[Message], whole: str, render: Render) -> tuple[dict[int, Span], str | None]:
        """Where in `whole`, the rendering of `messages`, each trained answer lies, by the index of its message.

        With them comes the prompt that asks for the last one, if the template gives one.
        """
        spans: dict[int, Span] = {}
        prompt, reached = None, 0
        for index, message in enumerate(messages):
            if not is_answer(message):
                continue
            prompt = _attempt(render, messages[:index], True) if index else None
            if prompt is not None and whole.startswith(prompt) and len(prompt) >= reached:
                start = len(prompt)
            else:
                start = self._start_in_gap(messages, index, whole, render, prompt or "", reached)
            reached = self._end(messages, index, whole, render, start)
            if start >= reached:
                raise ValueError(f"message {index + 1} cannot be found in the text that it renders")
            spans[index] = start, reached
        return spans, prompt

    def _start_in_gap(
        self, messages: list[Message], index: int, whole: str, render: Render, prompt: str, reached: int
    ) -> int:
        if index and is_answer(messages[index - 1]):
            gap = reached
        else:
            edges = (_edge(messages, earlier, whole, render, at_end=True) for earlier in reversed(range(index)))
            gap = next((edge for edge in edges if edge is not None and edge >= reached), reached)
        between = whole[gap : _next_message(messages, index, whole, render, gap)]
        if self._header and self._header in between:
            return gap + between.index(self._header) + len(self._header)
        # The answer opens in another way: with reasoning, or in the turn that called a tool. It starts where the
        # prompt, from the end of the message before, stops matching.
        asking = _following(prompt, whole[:gap])
        return gap + len(_whole_tags(commonprefix([asking, between]), asking))

    def _end(self, messages: list[Message], index: int, whole: str, render: Render, start: int) -> int:
        is_last = index == len(messages) - 1
        through = whole if is_last else _attempt(render, messages[: index + 1], False) or ""
        through = through.removesuffix(self._trailer)
        if len(through) > start and whole.startswith(through):
            if self.end_token:
                return len(through)
            # GLM closes no turn: the next role's token ends it.
            following = whole[len(through) :].lstrip()
            token = max((token for token in self._tokens if following.startswith(token)), key=len, default="")
            return len(whole) - len(following) + len(token) if token else len(through)
        gap_end = _next_message(messages, index, whole, render, start)
        if closed := self._after_last_end(whole[start:gap_end]):
            return start + closed
        shared = len(commonprefix([through, whole]))
        return self._past_token(whole, shared) if start < shared <= gap_end else gap_end

    def _past_token(self, text: str, place: int) -> int:
        """`place`, or the end of the control token that it falls in: <|user|> and <|system|> share their start."""
        for token in self._tokens:
            found = text.find(token, max(place - len(token) + 1, 0), place + len(token) - 1)
            if found >= 0:
                return found + len(token)
        return place
