"""Walk a dataset's files, or its split on the hub, and give what a form's reader makes of them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowprec.data.corrections import with_corrections
from lowprec.data.forms.base import Reading
from lowprec.data.hub import read_hub
from lowprec.data.summary import Summary
from lowprec.errors import ConfigError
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
    for path in files:
        summary.opened.append(path)
        if suffix(path) in TEXT_SUFFIXES and reading.form.takes_documents:
            yield str(path), path
        else:
            yield from reader.read(with_corrections(read_records(path, reader.expected, cfg.name), cfg))
