"""From users' files to token ids and labels."""

from lowprec.data.chat import prompt_ids
from lowprec.data.examples import Example, Examples
from lowprec.data.files import read_records
from lowprec.data.inheritance import inherit_settings
from lowprec.data.load import load_examples
from lowprec.data.spec import DatasetConfig

__all__ = ["DatasetConfig", "Example", "Examples", "inherit_settings", "load_examples", "prompt_ids", "read_records"]
