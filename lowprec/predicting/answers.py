"""The new cells of each row: from a classifier, from the nearest label's name, or from a written answer."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lowprec.data.corrections import CONFIRMED, FIELD_PREFIX, ORIGINAL, PREDICTION
from lowprec.errors import ConfigError
from lowprec.notices import notice, notice_once
from lowprec.predicting.questions import Question
from lowprec.readers.columns import column_name

Cells = dict[str, Any]  # by column; a JSON answer's are under "fields"
MAX_FIELDS = 200
_BLANK: Cells = {"needs_review": True}
_LIST_OF_LABELS = "Which of these labels fits the user's text best? Answer with the label alone.\n\n{}"


class Answerer:
    """`model` is what `lowprec.load` gives, and `keys` are those of an answer."""

    def __init__(self, model: Any, keys: dict[str, Any], batch_size: int = 16, target_precision: float | None = None):
        self._model, self._keys, self._batch_size, self._precision = model, dict(keys), batch_size, target_precision
        choices = keys.get("choices")
        self._choices = None if choices in (None, "labels", ["labels"], "any", ["any"]) else list(choices)
        asks_otherwise = choices not in (None, "labels", ["labels"]) or keys.keys() - {"choices", "seed"}
        is_encoder = hasattr(model, "embed")
        if keys.get("n", 1) != 1:
            raise ConfigError("predict gives one answer for each row, so n must be 1. For several, use generate.")
        if is_encoder and (unused := sorted(keys.keys() - {"choices", "seed"})):
            raise ConfigError(f"This model is an encoder, which writes no text, so it takes no {unused[0]}.")
        if is_encoder and self._choices:
            self._answer, self._names = self._nearest, self._unit(self._readable(self._choices), "document")
        elif model.labels and (is_encoder or not asks_otherwise):
            self._answer = self._classified
        elif is_encoder:
            raise ConfigError(
                "This model has no labels. Give a fine-tune as model=, or the labels' names for first guesses, "
                "as in 'choices=[billing, fraud]'."
            )
        else:
            self._answer = self._written
            if self._choices and not model.labels:  # a constraint alone does not show the model its options
                self._keys.setdefault("system", _LIST_OF_LABELS.format("\n".join(self._choices)))
            model.batch([], **self._keys)  # which checks the keys
        if target_precision is not None and self._answer != self._classified:
            raise ConfigError("target_precision is for a model that was tuned on labels, and asked for those.")
        self.gives_labels = self._answer == self._classified or bool(self._choices)
        self.refused = 0  # rows that the model could not be asked

    def answer(self, questions: Sequence[Question], places: Sequence[str]) -> list[Cells]:
        asked = [index for index, question in enumerate(questions) if question.prompt]
        try:
            answers = (
                dict(zip(asked, self._answer([questions[index] for index in asked]), strict=True)) if asked else {}
            )
        except ConfigError:  # one row, such as a text past the model's context, should not cost the others
            answers = self._one_by_one(questions, places, asked)
        return [answers.get(index, _BLANK) for index in range(len(questions))]

    def _one_by_one(self, questions: Sequence[Question], places: Sequence[str], asked: list[int]) -> dict[int, Cells]:
        answers, errors = {}, {}
        for index in asked:
            try:
                [answers[index]] = self._answer([questions[index]])
            except ConfigError as error:
                errors[index] = error
        if errors:
            index, first = next(iter(errors.items()))
            if not answers and len(errors) > 1:
                raise ConfigError(f"{places[index]}: {first}")
            if not self.refused:
                notice(f"{places[index]} gets no prediction, and is marked for review. {first}")
            self.refused += len(errors)
        return answers

    def _classified(self, questions: list[Question]) -> list[Cells]:
        pairs = [each.pair or "" for each in questions] if any(each.pair is not None for each in questions) else None
        results = self._model.classify([each.prompt for each in questions], pairs, target_precision=self._precision)
        return [
            {
                PREDICTION: result.text,
                "confidence": round(result.confidence, 4),
                "runner_up": result.runner_up,
                "needs_review": result.needs_review,
            }
            for result in results
        ]

    @staticmethod
    def _readable(labels: list[str]) -> list[str]:
        return [label.replace("_", " ") for label in labels]

    def _unit(self, texts: list[str], kind: str) -> np.ndarray:
        vectors = self._model.embed(texts, kind=kind)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def _nearest(self, questions: list[Question]) -> list[Cells]:
        """No held-out rows have shown how often these are right, so they get no confidence."""
        assert self._choices
        texts = [_only_text(question) for question in questions]
        ranked = np.argsort(-self._unit(texts, "query") @ self._names.T, axis=1, kind="stable")[:, :2]
        best = [[self._choices[index] for index in row] for row in ranked]
        return [dict(zip((PREDICTION, "runner_up"), labels, strict=False)) | _BLANK for labels in best]

    def _written(self, questions: list[Question]) -> list[Cells]:
        prompts = [_only_text(question) if question.pair else question.prompt for question in questions]
        rows = []
        for reply in self._model.batch(prompts, self._batch_size, **self._keys):
            is_unsure = reply.cut_short or not reply.strip() or bool(self._choices)
            rows.append({PREDICTION: str(reply), "needs_review": is_unsure})
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(value := json.loads(reply, parse_constant=str), dict):
                    rows[-1]["fields"] = value
        return rows


def _only_text(question: Question) -> str:
    text = question.prompt if isinstance(question.prompt, str) else question.prompt.get("prompt")
    if text is None:
        raise ConfigError("It is a conversation, where a text is needed. Set dataset.column_map.input.")
    return f"{text}\n\n{question.pair}" if question.pair else text


class Columns:
    """Those that are added to a table. A JSON field gets one in the order in which it first appears."""

    def __init__(self, gives_labels: bool, answers: Iterable[Cells], taken: Iterable[str]) -> None:
        self.types: dict[str, type] = {PREDICTION: str}
        if gives_labels:
            self.types |= {"confidence": float, "runner_up": str}
        self.types["needs_review"] = bool
        used = {*map(column_name, taken), *self.types, "confidence", CONFIRMED, ORIGINAL, ""}
        self._fields: dict[str, str] = {}
        for key in (key for cells in answers for key in cells.get("fields", ()) if key not in self._fields):
            if len(self._fields) == MAX_FIELDS:
                notice_once(f"Only {MAX_FIELDS} fields get a column. The column {PREDICTION} has the whole answers.")
                break
            column = key
            while column_name(column) in used:
                column = FIELD_PREFIX + column
            used.add(column_name(column))
            self._fields[key] = column
        self.types |= dict.fromkeys((*self._fields.values(), CONFIRMED, ORIGINAL), str)

    def of(self, cells: Cells) -> Cells:
        fields = {self._fields[key]: value for key, value in cells.get("fields", {}).items() if key in self._fields}
        return cells | fields | {ORIGINAL: cells.get(PREDICTION)}
