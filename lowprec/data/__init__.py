"""From users' files to token ids and labels."""

from lowprec.data.cases import Case
from lowprec.data.chat import prompt_ids
from lowprec.data.examples import Example, Examples
from lowprec.data.files import read_records
from lowprec.data.history import new_questions, remembered_examples, seen_by
from lowprec.data.inheritance import inherit_settings
from lowprec.data.load import load_examples
from lowprec.data.prompts import Prompt, Prompter
from lowprec.data.questions import Seen
from lowprec.data.remembered import Remembered
from lowprec.data.spec import DatasetConfig

__all__ = [
    "Case",
    "DatasetConfig",
    "Example",
    "Examples",
    "Prompt",
    "Prompter",
    "Remembered",
    "Seen",
    "inherit_settings",
    "load_examples",
    "new_questions",
    "prompt_ids",
    "read_records",
    "remembered_examples",
    "seen_by",
]
