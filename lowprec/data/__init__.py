"""From users' files to token ids and labels."""

from lowprec.data.cases import Case
from lowprec.data.chat import prompt_ids
from lowprec.data.examples import Example, Examples
from lowprec.data.files import read_records
from lowprec.data.inheritance import inherit_settings, name_trained_files, remembered_examples, with_label_as_answer
from lowprec.data.load import load_examples
from lowprec.data.prompts import Prompt, Prompter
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
    "inherit_settings",
    "load_examples",
    "name_trained_files",
    "prompt_ids",
    "read_records",
    "remembered_examples",
    "with_label_as_answer",
]
