import pytest

from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.notices import notice_once
from tests.data.chat_styles import write_jsonl


@pytest.fixture(autouse=True)
def say_notices_again():
    notice_once.cache_clear()


@pytest.fixture
def load(tmp_path):
    def load(tokenizer, *records, context=None, **options):
        source = write_jsonl(tmp_path / "data.jsonl", *records)
        return load_examples(DatasetConfig(source, **options), tokenizer, context)

    return load
