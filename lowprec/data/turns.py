"""Find the assistant's turns in a rendered conversation, for templates that do not mark them.

A turn runs from the end of the generation prompt to its end-of-turn token. Most templates only ever append, so
rendering a conversation's beginning gives both places. Some rewrite earlier text once more follows: Qwen3 drops
old reasoning, and Mistral moves the system prompt. Those keep their number of end tokens, so we count them.
"""

import bisect
import re
from collections.abc import Callable, Iterable
from os.path import commonprefix

from lowprec.data.messages import Message, is_answer

Render = Callable[[list[Message], bool], str]
Span = tuple[int, int]

_PROBE = [{"role": role, "content": f"probe{number}text"} for number, role in enumerate(["user", "assistant"] * 2)]


class TurnFinder:
    def __init__(self, render: Render, control_tokens: Iterable[str], eos: str | None) -> None:
        """Learn from a made-up conversation how the template opens and closes an answer."""
        tokens = [token for token in (*control_tokens, eos) if token and token.strip()]

        def first_token(text: str) -> str:
            return min((t for t in tokens if t in text), key=lambda t: (text.index(t), -len(t)), default="")

        parts = re.split(r"probe\dtext", render(_PROBE, False))
        if len(parts) != len(_PROBE) + 1:
            raise ValueError("it does not write each message's text once")
        between, after = parts[2], parts[4]
        if eos and eos in between and eos in after:  # it may follow another closing token, and must be trained
            tokens = [eos]
        self.end_token = first_token(after)  # empty if the template closes an answer with none
        self._trailer = after.partition(self.end_token)[2] if self.end_token else ""
        earlier = first_token(between)
        self._ends = re.compile(f"{re.escape(earlier)}|{re.escape(self.end_token or earlier)}") if earlier else None
        opening = render(_PROBE[:1], True).rpartition("probe0text")[2]
        shared = commonprefix([opening, parts[1]])
        self._header = (self._ends.split(shared)[-1] if self._ends else shared).lstrip()

    def spans(self, messages: list[Message], whole: str, render: Render) -> list[Span]:
        """Where in `whole`, the rendering of `messages`, each trained answer lies."""
        ends = [found.end() for found in self._ends.finditer(whole)] if self._ends else []
        spans: list[Span] = []
        for index, message in enumerate(messages):
            if not is_answer(message):
                continue
            start = self._start(render(messages[:index], True) if index else self._header, whole, ends)
            end = self._end(whole if index == len(messages) - 1 else render(messages[: index + 1], False), whole, ends)
            if not (spans[-1][1] if spans else 0) <= start < end:
                raise ValueError(f"message {index + 1} cannot be found in the text that it renders")
            spans.append((start, end))
        return spans

    def _start(self, prompt: str, whole: str, ends: list[int]) -> int:
        if whole.startswith(prompt):
            return len(prompt)
        *closed, rest = self._ends.split(prompt) if self._ends else [prompt]
        if not self._header or len(closed) > len(ends):
            return -1
        after = ends[len(closed) - 1] if closed else 0
        headers = [found.end() for found in re.finditer(re.escape(self._header), whole)]
        wanted = bisect.bisect_right(headers, after) + max(rest.count(self._header), 1) - 1
        return headers[wanted] if wanted < len(headers) else -1

    def _end(self, through: str, whole: str, ends: list[int]) -> int:
        through = through.removesuffix(self._trailer)
        if whole.startswith(through):
            return len(through)
        if self._ends is None:  # only the conversation's last turn is closed
            return len(commonprefix([through, whole]))
        count = len(self._ends.findall(through))
        return ends[count - 1] if 0 < count <= len(ends) else -1
