"""`model=auto`: an encoder for labels, in the data's language, and a causal LM for anything else."""

import contextlib
import dataclasses
import datetime
import json
import operator
import re
from typing import Any

from lowprec.architectures.encoders import ENCODERS
from lowprec.config.common import RecipeConfig
from lowprec.config.yaml_text import read_yaml
from lowprec.data.forms.base import Reading
from lowprec.data.forms.labels import Entry, read_entries
from lowprec.data.forms.table import FORMS
from lowprec.data.labels import MAX_LABEL_LENGTH, AnswerTally
from lowprec.data.questions import question_digest
from lowprec.data.summary import Summary
from lowprec.encoders.modules import HEAD_FILE
from lowprec.errors import ConfigError
from lowprec.models.locating import locate
from lowprec.paths import user_path
from lowprec.trainable.blueprint import TRAINABLES
from lowprec.training.objectives.table import section_that_is_on

CAUSAL_LM = RecipeConfig.model
ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

# Common in English, and no common words of its neighbours, as "is", "in", "was" and "die" are.
_ENGLISH = frozenset(
    """the and you your my it this that with have has what how why when where which who can could would should not
    are were be been they their there she his from about please does did to for of on at but if any some just very
    i up out get tell need with don't can't it's what's i'm""".split()  # noqa: SIM905
)
_WORD = re.compile(r"[^\W\d_]+(?:'[a-z]+)?")
_ENGLISH_WORDS, _ENGLISH_ROWS, _FOREIGN_LETTERS = 0.15, 0.9, 0.01  # shares
_FIRST_ROWS = 200
_MOST_REPEATING = 0.05  # of the rows, whose list names a label twice
_PHRASE, _ENGLISH_PHRASES = 3, 0.7  # words; the share of such texts that has one of those
_SENTENCE = 8  # words, among which English nearly always has one of those
_FOR_A_CAUSAL_LM = ("dataset.system", "dataset.template_args", "dataset.train_on_input", "generation.json_schema")


def is_english(texts: list[str]) -> bool:
    """In doubt it is not, since the multilingual encoder reads English too."""
    rows = [_WORD.findall(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").lower()) for text in texts]
    words = [word for row in rows for word in row]
    letters = "".join(words)
    sentences = [row for row in rows if len(row) >= _SENTENCE]
    phrases = [row for row in rows if len(row) >= _PHRASE]
    return (
        sum(not _ENGLISH.isdisjoint(row) for row in phrases) >= _ENGLISH_PHRASES * len(phrases)
        and sum(word in _ENGLISH for word in words) >= _ENGLISH_WORDS * len(words) > 0
        and sum(not letter.isascii() for letter in letters) <= _FOREIGN_LETTERS * len(letters)
        and sum(not _ENGLISH.isdisjoint(row) for row in sentences) >= _ENGLISH_ROWS * len(sentences)
    )


def keys_that_are_set(cfg: Any, keys: tuple[str, ...]) -> list[str]:
    """Those of the dotted `keys` that have a value, in sections that are on."""
    sections = {key: getattr(cfg, key.partition(".")[0], None) for key in keys}
    return [key for key in keys if sections[key] and operator.attrgetter(key)(cfg)]


def _are_structured(entries: list[Entry]) -> bool:
    """Whether the answers are objects, or lists in which order or repeats may matter, as they never do in labels."""
    answers = [entry.labels for entry in entries if entry.labels]
    lists = [(entry.text, entry.labels) for entry in entries if entry.labels and len(entry.labels) > 1]
    repeating = sum(len(set(labels)) < len(labels) for _, labels in lists)
    are_copied = bool(lists) and all(label in text for text, labels in lists for label in labels)
    has_objects = any(label.startswith("{") for labels in answers for label in labels)
    return has_objects or are_copied or repeating > _MOST_REPEATING * len(answers)


def _labelled_texts(cfg: Any) -> list[Entry] | None:
    """The rows, if they are texts with labels."""
    summary = Summary()
    reading = Reading(
        cfg.dataset, FORMS["labels"], None, None, True, datetime.date.today(), True, None, None, None, None
    )
    opening = dataclasses.replace(cfg.dataset, max_examples=min(cfg.dataset.max_examples or _FIRST_ROWS, _FIRST_ROWS))
    try:
        first = read_entries(dataclasses.replace(reading, cfg=opening), summary)
        if any(len(label) > MAX_LABEL_LENGTH for entry in first for label in entry.labels or ()):
            return None  # without reading all of what may be a very large dataset
        entries = first if len(first) < _FIRST_ROWS else read_entries(reading, summary)
    except ConfigError:  # such as a conversation. If the data is at fault, reading it for the causal LM says so.
        return None
    if _are_structured(entries):
        return None
    systems = {entry.system for entry in entries}
    tally = AnswerTally()
    for entry in entries:
        for case in entry.label_cases():
            tally.add(case, question_digest(case))
    are_said_to_be = cfg.dataset.label_separator or cfg.unlabelled
    are_said_to_be = are_said_to_be or (cfg.generation and cfg.generation.choices == ["labels"])
    are_labels = tally.are_classes or (are_said_to_be and tally.choices)
    return entries if are_labels and len(tally.choices or ()) > 1 and len(systems) == 1 else None


def _are_pairs_for_a_causal_lm(cfg: Any, entries: list[Entry]) -> bool:
    """On SNLI it beats the encoder, but only that takes folds, unlabelled rows or several labels for a row."""
    needs_encoder = cfg.folds or cfg.unlabelled or cfg.dataset.label_separator
    return not needs_encoder and all(entry.pair is not None and len(entry.labels or ()) == 1 for entry in entries)


def _resumed_model(cfg: Any) -> str | None:
    if not cfg.resume_from_checkpoint:
        return None
    start = cfg.output_dir if cfg.resume_from_checkpoint is True else cfg.resume_from_checkpoint
    if not start:
        return None
    path = user_path(start).resolve()
    folders = [path, *path.parents[:2]]  # a checkpoint is two below its run
    saved = next((folder / "recipe.yaml" for folder in folders if (folder / "recipe.yaml").is_file()), None)
    return str(read_yaml(saved)["model"]) if saved else None


def choose_model(cfg: Any) -> tuple[str, str]:
    """The model, and why."""
    if model := _resumed_model(cfg):
        return model, "which the run began with"
    keys = keys_that_are_set(cfg, (*TRAINABLES["encoder"].unsupported, *_FOR_A_CAUSAL_LM))
    if key := section_that_is_on(cfg) or next(iter(keys), None):
        return CAUSAL_LM, f"a causal LM, as {key} is set"
    if (entries := _labelled_texts(cfg)) is None:
        return CAUSAL_LM, "a causal LM, as the data is not texts with labels"
    if is_english([entry.case.messages[0]["content"] for entry in entries]):
        if _are_pairs_for_a_causal_lm(cfg, entries):
            return CAUSAL_LM, f"a causal LM, which learns pairs better; model={ENGLISH_ENCODER} is quicker"
        return ENGLISH_ENCODER, "an encoder, as the answers are labels and the texts are in English"
    return MULTILINGUAL_ENCODER, "a multilingual encoder, as the answers are labels and the texts may not be in English"


def names_an_encoder(model: str) -> bool:
    """Told from a folder's config alone. Whatever is wrong with a model is reported when it is opened."""
    if model in (ENGLISH_ENCODER, MULTILINGUAL_ENCODER, CAUSAL_LM):
        return model != CAUSAL_LM
    with contextlib.suppress(ConfigError, OSError, ValueError, AttributeError):
        folder, _ = locate(model, trust_remote_code=False)
        if (folder / HEAD_FILE).is_file() or (folder / "adapter" / HEAD_FILE).is_file():
            return True
        config = json.loads((folder / "config.json").read_bytes())
        return config.get("model_type") in ENCODERS and not config.get("is_decoder")
    return False
