"""Datasets on the Hugging Face hub."""

import errno

from lowprec.data.json_files import as_record
from lowprec.data.spec import DatasetConfig
from lowprec.data.text import Records
from lowprec.errors import ConfigError


def read_hub(cfg: DatasetConfig) -> Records:
    import datasets

    try:
        rows = datasets.load_dataset(cfg.source, cfg.name, split=cfg.split or "train", revision=cfg.revision)
    except Exception as error:  # datasets and its HTTP client share no base class
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"{cfg.source} is not a local path, and did not load as a hub dataset: {cause:.400} "
            "Check source, name and split; a gated dataset needs HF_TOKEN."
        ) from None
    for number, row in enumerate(rows, 1):
        where = f"{cfg.source}, row {number}"
        yield where, as_record(row, where)
