"""From a dataset's records to token ids and labels."""

from lowprec.data.config import DatasetConfig
from lowprec.data.examples import Examples

__all__ = ["DatasetConfig", "Examples"]
