"""Datasets on the Hugging Face hub."""

import errno
from collections.abc import Iterator
from typing import Any

from lowprec.data.config import DatasetConfig
from lowprec.errors import ConfigError
from lowprec.readers.json_files import as_record
from lowprec.readers.tables import from_arrow, with_class_names
from lowprec.readers.text import Records


def _rows(cfg: DatasetConfig) -> Iterator[dict[str, Any]]:
    import datasets

    # A few examples should not cost the whole split. Offline, only a split that was downloaded whole can be read.
    streaming = {"streaming": True} if cfg.max_examples and not datasets.config.HF_HUB_OFFLINE else {}
    try:
        split = cfg.split or "train"
        rows = datasets.load_dataset(cfg.source, cfg.name, split=split, revision=cfg.revision, **streaming)
        features = getattr(rows, "features", None)
        yield from (with_class_names(row, features) for row in rows)
    except Exception as error:  # datasets and its HTTP client share no base class
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"{cfg.source} is not a local path, and did not load as a hub dataset: {cause:.400} "
            "Check source, name and split; a gated dataset needs HF_TOKEN."
        ) from None


def read_hub(cfg: DatasetConfig) -> Records:
    """The records of the split that `cfg` names."""
    for number, row in enumerate(_rows(cfg), 1):
        where = f"{cfg.source}, row {number}"
        yield where, as_record({name: from_arrow(cell) for name, cell in row.items()}, where)
