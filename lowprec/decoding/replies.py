"""What goes into a loaded model's methods, and what comes back, whatever its kind."""

from typing import Any

from lowprec.chat.tool_calls import Call
from lowprec.decoding.answers import Answer
from lowprec.decoding.generation import Generation
from lowprec.errors import ConfigError
from lowprec.labels.classification import Classification

Question = str | list[dict] | dict[str, Any]  # a text, messages, or a row as in `prompts_file`
_OTHER_KEYS = {"system": None, "tools": None, "chat": True, "seed": 0}


class Reply(str):
    """An answer's text, which also has its `reasoning` and parsed `tool_calls`, and says if it was `cut_short`.

    A label has its `confidence`, the `probabilities` of all the labels, and whether it `needs_review`.
    """

    reasoning: str
    tool_calls: list[Call]
    cut_short: bool
    confidence: float | None = None
    probabilities: dict[str, float] | None = None
    needs_review: bool | None = None
    classification: Classification | None = None  # those three, and more

    @classmethod
    def of(cls, answer: Answer) -> "Reply":
        reply = cls(answer.text)
        reply.reasoning, reply.tool_calls, reply.cut_short = answer.reasoning, answer.tool_calls, answer.cut_short
        if classified := answer.classification:
            reply.classification = classified
            reply.confidence, reply.probabilities = classified.confidence, classified.probabilities
            reply.needs_review = classified.needs_review
        return reply

    @classmethod
    def of_labels(cls, answer: Classification) -> "Reply":
        return cls.of(Answer(answer.text, answer.text, classification=answer))


def split_keys(keys: dict[str, Any]) -> tuple[Generation, dict[str, Any]]:
    """A call's keys of generation, and its `system`, `tools`, `chat` and `seed`."""
    known = [*Generation.names(), *_OTHER_KEYS]
    if unknown := [key for key in keys if key not in known]:
        raise ConfigError(f"Unknown key {unknown[0]!r}. The keys are: {', '.join(known)}.")
    others = {key: keys.get(key, default) for key, default in _OTHER_KEYS.items()}
    return Generation(**{key: value for key, value in keys.items() if key not in others}), others
