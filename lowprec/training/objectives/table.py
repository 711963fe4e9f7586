"""The objectives that a config can turn on."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from lowprec.config.schema import setting
from lowprec.errors import ConfigError
from lowprec.training.objectives.base import Objective
from lowprec.training.objectives.classifier import Classifier
from lowprec.training.objectives.contrastive import Contrastive
from lowprec.training.objectives.distillation import Distillation
from lowprec.training.objectives.dpo import Dpo
from lowprec.training.objectives.grpo import Grpo
from lowprec.training.objectives.sft import Sft

# By `ModelSource.kind`, where no section is on.
DEFAULT_OBJECTIVES: dict[str, type[Objective]] = {"causal_lm": Sft, "encoder": Classifier}


@dataclass(kw_only=True)
class ObjectiveSections:
    """A row for each built-in objective: a section of the config, which is off until one of its keys is set."""

    distillation: Distillation | None = setting(None, "Learn from a teacher's probabilities")
    contrastive: Contrastive | None = setting(None, "Tune an embedder on queries and their documents")
    dpo: Dpo | None = setting(None, "Learn from chosen and rejected answers")
    grpo: Grpo | None = setting(None, "Learn from a reward")


def section_that_is_on(cfg: Any) -> str | None:
    """The key of `cfg` that holds an objective, whether a built-in one or a recipe's own."""
    keys = [field.name for field in dataclasses.fields(cfg) if isinstance(getattr(cfg, field.name), Objective)]
    if len(keys) > 1:
        raise ConfigError(f"{' and '.join(keys)} are each an objective, and a run has one. Remove all but one.")
    return keys[0] if keys else None


def objective_of(cfg: Any, kind: str) -> Objective:
    """That of the section that is on, or else the usual one for that kind of model."""
    section = section_that_is_on(cfg)
    return require_kind(getattr(cfg, section), kind, section) if section else DEFAULT_OBJECTIVES[kind]()


def require_kind(objective: Objective, kind: str, name: str) -> Objective:
    if objective.trains != kind:
        words = {"causal_lm": "a causal language model", "encoder": "an encoder"}
        raise ConfigError(f"{name} trains {words[objective.trains]}, and this model is {words[kind]}. Use another.")
    return objective
