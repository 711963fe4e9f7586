"""From a transformers config to its row in the table of architectures, and to its ModelSpec."""

from typing import Any

from lowprec.architectures import ARCHITECTURES
from lowprec.architectures.base import Architecture, Inexpressible, Values
from lowprec.architectures.spec import ModelSpec


def family_of(config: Any) -> Architecture | None:
    """None for a model type that the table lacks, or whose code is not transformers' own."""
    return ARCHITECTURES.get(config.model_type) if type(config).__module__.startswith("transformers.") else None


def values_of(family: Architecture, config: Any) -> Values:
    return family.completed(config.to_dict())


def spec_of(config: Any) -> ModelSpec | None:
    """None for a model that only its own code can describe."""
    if (family := family_of(config)) is None:
        return None
    try:
        return family.spec(values_of(family, config))
    except Inexpressible:
        return None
