"""Walk a dataset's files, or its split on the hub, and give what a form's reader makes of them."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowprec.chat.messages import Conversation
from lowprec.data.corrections import PREDICTION, is_prediction, with_corrections
from lowprec.data.forms.base import Reading
from lowprec.data.hub import read_hub
from lowprec.data.questions import text_digest
from lowprec.data.summary import Summary
from lowprec.errors import ConfigError
from lowprec.notices import notice_once
from lowprec.readers.columns import column_name
from lowprec.readers.files import TEXT_SUFFIXES, is_hub_name, missing, read_records, suffix
from lowprec.readers.sources import Listing, list_files
from lowprec.readers.workbooks import WORKBOOK_SUFFIXES


def read_items(reading: Reading, summary: Summary) -> Iterator[tuple[str, Any]]:
    """Each item with where it is from. A text file that is one document comes as its `Path`."""
    cfg, reader = reading.cfg, reading.form.reader(reading.cfg, summary)
    summary.listing = Listing(reading.files) if reading.files else list_files(cfg.source, cfg.split)
    files: list[Path] = summary.listing.files
    if not files:
        if not is_hub_name(cfg.source):
            raise missing(cfg.source)
        yield from reader.read(read_hub(cfg))
    elif cfg.revision or (cfg.name and not any(suffix(path) in WORKBOOK_SUFFIXES for path in files)):
        raise ConfigError(f"name and revision apply to hub datasets, and {cfg.source} is local. Remove them.")
    corrected = _corrected_questions(reading, files)
    replaced = 0
    for path in files:
        summary.opened.append(path)
        if suffix(path) in TEXT_SUFFIXES and reading.form.takes_documents:
            yield str(path), path
            continue
        for where, item in reader.read(with_corrections(read_records(path, reader.expected, cfg.name), cfg)):
            if corrected and corrected.get(_answered_question(item), path) != path:
                replaced += 1
            else:
                yield where, item
    if replaced:
        notice_once(f"{replaced:,} row(s) give way to the same text in a reviewed file of predictions.")


def _answered_question(item: Any) -> int | None:
    if not (isinstance(item, Conversation) and item.messages and item.messages[-1]["content"].strip()):
        return None
    return text_digest(*(turn["content"] for turn in item.messages[:-1] if turn["role"] != "system"))


def _corrected_questions(reading: Reading, files: list[Path]) -> dict[int | None, Path]:
    """Those that a file of predictions answers, each with the last such file, whose answer replaces any other's."""
    found: dict[int | None, Path] = {}
    cfg, reader = reading.cfg, reading.form.reader(reading.cfg, Summary())
    if (
        len(files) < 2
        or not reading.form.is_supervised
        or PREDICTION in map(column_name, (cfg.column_map or {}).values())
    ):
        return found
    for path in (path for path in files if suffix(path) not in TEXT_SUFFIXES):
        records = read_records(path, reader.expected, cfg.name)
        if (first := next(records, None)) and is_prediction(first[1]):
            items = reader.read(with_corrections(itertools.chain([first], records), cfg))
            found |= {_answered_question(item): path for _, item in items}
    found.pop(None, None)
    return found
