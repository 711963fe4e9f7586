"""Tables that are in memory: DataFrames of pandas and Polars, Arrow tables, `datasets.Dataset` and lists."""

import json
from collections.abc import Iterable
from typing import Any

from lowprec.readers.tables import with_class_names


def is_pandas(table: Any) -> bool:
    return hasattr(table, "iloc")


def is_table(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], dict)
    return is_pandas(value) or any(hasattr(value, name) for name in ("to_dicts", "to_pylist", "features"))


def rows_of(table: Any) -> Iterable[Any]:
    """Iterating over a DataFrame would give its columns. Anything that is no table is its own rows."""
    if is_pandas(table):
        cells = table.astype(object).where(table.notna(), None)
        return cells.rename(columns=str).to_dict("records") if hasattr(table, "columns") else cells
    for method in ("to_dicts", "to_pylist"):
        if hasattr(table, method):
            return getattr(table, method)()
    if hasattr(table, "features"):
        return (with_class_names(row, table.features) for row in table)
    return table


def as_json_lines(table: Any) -> bytes:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    rows = (row if isinstance(row, dict) else {"text": row} for row in rows_of(table))
    return "".join(f"{json.dumps(row, default=plain)}\n" for row in rows).encode()
