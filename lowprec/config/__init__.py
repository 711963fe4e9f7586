"""What every recipe shares: its typed config, its output folder, and its first and last lines."""

from lowprec.config.common import RecipeConfig, announce
from lowprec.config.output import open_output

__all__ = ["RecipeConfig", "announce", "open_output"]
