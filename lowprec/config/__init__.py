"""What every recipe shares: its typed config, its output folder, and its first and last lines."""

from lowprec.config.common import RecipeConfig, announce, command_line
from lowprec.config.output import Output, check_output, open_output

__all__ = ["Output", "RecipeConfig", "announce", "check_output", "command_line", "open_output"]
