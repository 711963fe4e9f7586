"""The columns that are added to a table."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lowprec.readers.columns import column_name

KEPT_PREFIX = "input_"


@dataclass(frozen=True)
class Added:
    """`rows()` gives each record's place, as its reader words it, and its new cells."""

    types: dict[str, type]  # by column
    rows: Callable[[], Iterator[tuple[str, dict[str, Any]]]]

    def kept_name(self, name: str) -> str:
        """An input column's name, which gives way to a new one."""
        is_taken = re.sub(f"^({KEPT_PREFIX})*", "", column_name(name)) in self.types
        return KEPT_PREFIX + name.strip() if is_taken else name


def as_cell(value: Any) -> str:
    """As a spreadsheet would spell it."""
    if value is None or isinstance(value, str):
        return value or ""
    return str(value).upper() if isinstance(value, bool) else json.dumps(value, ensure_ascii=False, default=str)
