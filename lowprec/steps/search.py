"""What `evaluate` and `quantize` share for an embedder: its queries, and the untuned model to set beside it."""

from typing import Any

from lowprec.data import DatasetConfig, Examples
from lowprec.data.load import load_examples
from lowprec.errors import ConfigError
from lowprec.models import open_model
from lowprec.notices import notice
from lowprec.training_info.history import trained_and_held_out
from lowprec.training_info.info import TrainingInfo
from lowprec.training_info.inheritance import inherit_settings


def search_pairs(section: DatasetConfig | None, info: TrainingInfo, source: Any) -> Examples | None:
    """Those of `section`, or else those that the run held out, as `source` tokenizes them."""
    if section is None:
        return trained_and_held_out(info, source.tokenizer, source.context_length, "search")[1]
    dataset = inherit_settings(section, info.section(), "search")
    return load_examples(dataset, source.tokenizer, source.context_length, form="search")


def untuned_model(info: TrainingInfo) -> Any:
    """The model that the run began with, if the run's record names it and it can still be opened."""
    if (name := info.run.untuned_model) is None:
        return None
    try:
        source = open_model(name)
        source.weight_files()
    except ConfigError as error:
        notice(f"The untuned model is not scored. {error}")
        return None
    return source
