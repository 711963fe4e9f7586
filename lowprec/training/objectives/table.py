"""The objectives that a config can turn on."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from lowprec.data.forms import Form
from lowprec.errors import ConfigError
from lowprec.training.objectives.base import Objective
from lowprec.training.objectives.distillation import Distillation
from lowprec.training.objectives.dpo import Dpo
from lowprec.training.objectives.grpo import Grpo


@dataclass(kw_only=True)
class ObjectiveSections:
    """A row for each built-in objective: a section of the config, which is off until one of its keys is set."""

    distillation: Distillation | None = None
    dpo: Dpo | None = None
    grpo: Grpo | None = None

    @property
    def data_form(self) -> Form:
        """How the data is to be read, for the objective that is on."""
        section = section_that_is_on(self)
        return getattr(self, section).reads if section else "examples"


def section_that_is_on(cfg: Any) -> str | None:
    """The key of `cfg` that holds an objective, whether a built-in one or a recipe's own."""
    keys = [field.name for field in dataclasses.fields(cfg) if isinstance(getattr(cfg, field.name), Objective)]
    if len(keys) > 1:
        raise ConfigError(f"{' and '.join(keys)} are each an objective, and a run has one. Remove all but one.")
    return keys[0] if keys else None
