"""`model.predict`: a table in memory, with the columns that `tune run predict` adds to a file."""

from typing import Any

from tqdm import tqdm

from lowprec.errors import ConfigError
from lowprec.notices import shows_bars
from lowprec.predicting.answers import Answerer, Cells, Columns
from lowprec.predicting.questions import QuestionReader, TableConfig
from lowprec.readers.frames import rows_of
from lowprec.readers.json_files import as_record
from lowprec.training_info.info import TrainingInfo
from lowprec.writers.added import Added
from lowprec.writers.frames import extended

CHUNK = 256  # rows that are answered together


def predict_table(model: Any, info: TrainingInfo, table: Any, keys: dict[str, Any]) -> Any:
    if isinstance(table, str | dict):
        raise ConfigError("predict takes a DataFrame, a Dataset, or a list of texts or of dicts. For one, use chat.")
    reader = QuestionReader(TableConfig(column_map=keys.pop("column_map", None)), info)
    batch_size, precision = keys.pop("batch_size", 16), keys.pop("target_precision", None)
    answerer = Answerer(model, keys, batch_size, precision)
    rows = [row if isinstance(row, dict) else {"text": row} for row in rows_of(table)]
    places = [f"Row {number}" for number in range(1, len(rows) + 1)]
    questions = [reader.of(as_record(row, where), where) for row, where in zip(rows, places, strict=True)]
    answers: list[Cells] = []
    with tqdm(total=len(rows), desc="Predicting", unit=" rows", leave=False, delay=1, disable=not shows_bars()) as bar:
        for start in range(0, len(rows), CHUNK):
            answers += answerer.answer(questions[start : start + CHUNK], places[start : start + CHUNK])
            bar.update(len(answers) - start)
    columns = Columns(answerer.gives_labels, answers, {name for row in rows for name in row})
    return extended(table, rows, Added(columns.types, lambda: zip(places, map(columns.of, answers), strict=True)))
