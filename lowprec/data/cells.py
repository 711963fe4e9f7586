"""Messages in an input or output cell, which a table can only hold as text."""

import re
from typing import Any

from lowprec.chat.messages import ROLES
from lowprec.readers.json_files import parse_literal

# An answer such as {"from": "Paris"} or {"role": "user"} is no message: that has a known speaker, and says something.
_OPENING = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)
_SAYING = re.compile(r"""["'](content|value|text|tool_calls|function_call)["']\s*:""")


def spells_messages(cell: Any) -> bool:
    """Whether a cell is the text of a message or a list of them, in JSON or as Python prints it."""
    return isinstance(cell, str) and bool(_OPENING.match(cell) and _SPEAKER.search(cell) and _SAYING.search(cell))


def parsed(cell: Any, where: str, column: str) -> Any:
    """The messages that a cell spells, or else the cell."""
    return parse_literal(cell, f"{where}, in {column}") if spells_messages(cell) else cell
