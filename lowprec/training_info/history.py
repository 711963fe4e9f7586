"""The rows that a model was trained on, and those that its run held out."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lowprec.data.config import DatasetConfig
from lowprec.data.examples import Examples
from lowprec.data.load import load_examples
from lowprec.data.questions import DIGEST, Seen
from lowprec.data.splits import shuffled_rows
from lowprec.notices import notice
from lowprec.readers.sources import list_files
from lowprec.training_info.info import StoredData, TrainingInfo


def new_questions(examples: Examples, seen: Seen) -> Examples:
    """The examples to measure on: those that the model has not learned, if there are any. A notice counts the rest."""
    new, learned = examples.new_and_learned(seen)
    if not learned:
        return examples
    count = len(learned.firsts())
    if not new:
        notice(f"All {count:,} example(s) to measure on repeat a training question: this measures what was memorized.")
        return examples
    notice(f"{count:,} example(s) repeat a training question, so results are of the other {len(new.firsts()):,}.")
    return new


def _load(
    data: StoredData | None, tokenizer: Any, context: int | None, info: TrainingInfo, form: str
) -> Examples | None:
    if data is None:
        return None
    if not all(file.is_in_place() for file in data.files):
        notice(f"The run's data, {data.files[0].path!r:.200}, has moved or changed, so it is not used.")
        return None
    files = [Path(file.path) for file in data.files]
    return load_examples(
        data.dataset(),
        tokenizer,
        context,
        keep_template=True,
        keep_cases=True,
        files=files,
        form=form,
        labels=info.labels,
        earlier_schema=info.generation.get("json_schema"),
    )


def trained_and_held_out(
    info: TrainingInfo, tokenizer: Any, context_length: int | None, form: str = "examples"
) -> tuple[Examples | None, Examples | None]:
    """The examples that a model was trained on, and those that were held out, where their files are as they were."""
    run = info.run
    rows = _load(run.training_data, tokenizer, context_length, info, form)
    if rows is None or run.validation_data:
        return rows, _load(run.validation_data, tokenizer, context_length, info, form)
    if run.val_fraction:
        return rows.divide(shuffled_rows(len(rows), run.val_fraction, run.seed))
    trained, held_out = rows.divide((run.seen or Seen()).has_held_out(rows.questions))
    return (trained, held_out) if held_out else (rows, None)


def examples_of_run(info: TrainingInfo, tokenizer: Any, context_length: int | None) -> Examples | None:
    """The labelled texts that a classifier's run held out or, if it learned them all, those."""
    trained, held_out = trained_and_held_out(info, tokenizer, context_length, "labels")
    if held_out:
        notice("Measuring on the rows that training held out.")
    elif trained:
        notice("The model learned every row, so this shows what it memorized. Its run's report has a fair score.")
    return held_out or trained


def _relocated(data: StoredData, paths: list[Path]) -> StoredData:
    """With any file that has moved found among `paths`, by its content."""
    places = ([file, *(replace(file, path=str(path)) for path in paths)] for file in data.files)
    return replace(data, files=[next((each for each in same if each.is_in_place()), same[0]) for same in places])


def _scored_questions(predictions: str | None, examples: Examples) -> np.ndarray:
    """Those of `examples` that an earlier run wrote to its predictions.jsonl, and so had held out."""
    if predictions is None or not examples.has_cases or not Path(predictions).is_file():
        return np.empty(0, DIGEST)
    try:
        prompts = {str(json.loads(line)["prompt"]) for line in Path(predictions).read_bytes().splitlines()}
    except (OSError, ValueError, LookupError, TypeError):
        return np.empty(0, DIGEST)
    return examples.questions[[bool(case and case.messages[-1]["content"] in prompts) for case in examples.cases()]]


def seen_by(
    info: TrainingInfo,
    tokenizer: Any,
    context_length: int | None,
    dataset: DatasetConfig | None = None,
    examples: Examples | None = None,
) -> TrainingInfo:
    """`info`, with its questions worked out from the data if its training info, of format 1, lists none.

    `dataset` may be that data under another name. If it is that data edited, as `examples`, there is no telling which
    rows are new, so all count as learned but those that the run is known to have held out.
    """
    run = info.run
    if run.seen is not None or run.training_data is None:
        return info
    paths = [path.absolute() for path in list_files(dataset.source, dataset.split).files] if dataset else []
    data = _relocated(run.training_data, paths)
    run = replace(run, training_data=data)
    trained, held_out = trained_and_held_out(replace(info, run=run), tokenizer, context_length)
    if trained:
        seen = Seen().after(trained.questions, trained.expected, held_out.questions if held_out else None)
        labels = info.labels if info.generation.get("choices") or trained.answers.labels else None
        return replace(info, labels=labels, run=replace(run, seen=seen))
    if examples is not None:
        rows = examples.firsts()
        scored = _scored_questions(run.predictions, rows)
        if len(scored) or any(Path(file.path) in paths for file in data.files):
            learned = np.setdiff1d(rows.questions, scored)
            notice(f"The starting model may have learned {len(learned):,} of these questions, so none is held out.")
            return replace(info, run=replace(run, seen=Seen().after(learned, np.zeros_like(learned), scored)))
    notice("Without that data, the questions that the model has learned cannot be told from new ones.")
    return info
