"""A request's body: JSON from a stranger, read one field at a time."""

import json
from typing import Any, NoReturn

from lowprec.serving.refusal import Refusal

NUMBER = (int, float)
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "a text", list: "a list"}
_LARGEST = 2**64  # JSON's numbers have no bound, and those of the code that gets them do


def _no_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is no JSON value")


class Fields:
    """A JSON object whose fields are taken out, so that what is left is what nothing used. null counts as absent."""

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, dict):
            raise Refusal(f"{path or 'The body'} must be a JSON object, not {values!r:.40}.", param=path or None)
        self._values = {name: value for name, value in values.items() if value is not None}
        self._prefix = f"{path}." if path else ""

    @classmethod
    def parse(cls, body: bytes) -> "Fields":
        try:
            return cls(json.loads(body, parse_constant=_no_constant))
        except (ValueError, RecursionError) as error:
            raise Refusal(f"The body is not valid JSON: {error!s:.200}") from None

    def refuse(self, name: str, fault: str) -> NoReturn:
        raise Refusal(f"{self._prefix}{name} {fault}", param=self._prefix + name)

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        if (value := self._values.pop(name, None)) is None:
            return default
        if type(value) not in kinds:
            wanted = " or ".join(
                _NOUNS.get(kind, "an object") for kind in kinds if not (kind is int and float in kinds)
            )
            self.refuse(name, f"must be {wanted}, not {value!r:.40}.")
        if type(value) in NUMBER and abs(value) >= _LARGEST:
            self.refuse(name, "is too large.")
        return value

    def need(self, name: str, *kinds: type) -> Any:
        if (value := self.take(name, *kinds)) is None:
            self.refuse(name, "is required.")
        return value

    def count(self, name: str, least: int, most: int | None = None) -> int | None:
        value = self.take(name, int)
        if value is not None and not least <= value <= (most or value):
            self.refuse(name, f"must be {f'from {least} to {most}' if most else f'at least {least}'}, not {value}.")
        return value

    def section(self, name: str) -> "Fields":
        return Fields(self.take(name, dict, default={}), self._prefix + name)

    def only(self, name: str, *neutral: Any) -> None:
        """A field of OpenAI's that is not implemented: refused, unless it asks for nothing."""
        if name in self._values and self._values.pop(name) not in neutral:
            self.refuse(name, "is not supported by this server. Leave it out.")

    def drop(self, *names: str) -> list[str]:
        """Those of `names` that were given."""
        return [name for name in names if self._values.pop(name, None) is not None]

    def finish(self) -> None:
        for name in self._values:
            self.refuse(f"{name:.80}", "is not a field that this server knows. Leave it out.")
