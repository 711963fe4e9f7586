"""A table that is in memory."""

from typing import Any

from lowprec.readers.frames import is_pandas
from lowprec.writers.added import Added, as_cell


def extended(table: Any, rows: list[dict[str, Any]], added: Added) -> Any:
    """A copy of `table` with more columns, of the same type. Anything but a DataFrame or a Dataset gives dicts."""
    new = [cells for _, cells in added.rows()]
    columns = {name: [cells.get(name) for cells in new] for name in added.types}
    if is_pandas(table):
        frame = table if hasattr(table, "columns") else table.to_frame(table.name or "text")
        return frame.rename(columns=lambda name: added.kept_name(name) if isinstance(name, str) else name).assign(
            **columns
        )
    if hasattr(table, "features") and hasattr(table, "add_column"):
        table = table.rename_columns({name: kept for name in table.features if (kept := added.kept_name(name)) != name})
        for name, values in columns.items():
            is_text = added.types[name] is str
            table = table.add_column(
                name, [as_cell(value) if is_text and value is not None else value for value in values]
            )
        return table
    records = [
        {added.kept_name(name): cell for name, cell in row.items()} | {name: cells.get(name) for name in added.types}
        for row, cells in zip(rows, new, strict=True)
    ]
    return type(table)(records, infer_schema_length=None, strict=False) if hasattr(table, "to_dicts") else records
