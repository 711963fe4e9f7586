"""`lowprec.load`: a model to ask from a script or a notebook."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from lowprec.chat.messages import is_missing
from lowprec.chat.prompts import Prompt
from lowprec.data.texts import PAIR_JOINER
from lowprec.decoding.answers import Answer
from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.decoder import Decoder
from lowprec.decoding.encoder import EncoderModel, with_pairs
from lowprec.decoding.replies import Question, Reply, split_keys
from lowprec.decoding.request import check_prompt
from lowprec.decoding.sampling import Sampling
from lowprec.errors import ConfigError
from lowprec.labels.classification import Classification
from lowprec.models import open_model
from lowprec.models.source import Source
from lowprec.notices import notice
from lowprec.paths import at_revision
from lowprec.precision import get_device, get_dtype
from lowprec.predicting.frames import predict_table
from lowprec.readers.frames import rows_of
from lowprec.training_info.info import TrainingInfo
from lowprec.training_info.prompter import Prompter


class Model:
    """Each method takes the keys of `generate`. A call keeps no history, but reuses what the last one computed.

    It answers one call at a time: a new one ends a stream that was not read to its end.
    """

    def __init__(self, source: Source, model: Any, as_trained: bool = True) -> None:
        self._source, self._as_trained = source, as_trained
        self._decoder = Decoder(model, source.tokenizer, Sampling())
        self.tokenizer, self.labels = source.tokenizer, source.training_info.labels

    def chat(self, prompt: Question, **keys: Any) -> Any:
        """The answer's text or, with `n` above 1, a list of them."""
        [asked] = self._prepare([prompt], keys)
        check_prompt(asked.ids, self._source.context_length)
        return self._replies([asked], self._decoder.form.n)[0]

    def stream(self, prompt: Question, **keys: Any) -> Iterator[str]:
        """The answer's text in pieces, as it is written."""
        [asked] = self._prepare([prompt], keys)
        if self._decoder.form.n > 1:
            raise ConfigError("stream gives one answer. For several, use chat or batch.")
        return self._decoder.stream(asked)

    def batch(self, prompts: Iterable[Question], batch_size: int = 16, **keys: Any) -> list[Any]:
        """What `chat` gives for each of `prompts`, or for each row of a table. A blank one gets an empty answer."""
        if isinstance(prompts, str | dict) or batch_size < 1:
            raise ConfigError("batch takes a list of prompts, and a batch_size of at least 1. For one, use chat.")
        asked = self._prepare(rows_of(prompts), keys)
        if blank := [number for number, prompt in enumerate(asked, 1) if not prompt.ids]:
            notice(f"{len(blank):,} prompt(s), such as number {blank[0]}, are blank, and get an empty answer.")
        return self._replies(asked, batch_size)

    def classify(
        self, texts: Any, pairs: Iterable[str | None] | None = None, *, target_precision: float | None = None
    ) -> list[Classification]:
        """For a model that was tuned on labels: the label of each text, conversation or row, with probabilities."""
        if not self.labels:
            raise ConfigError(f"{self._source.name} was not tuned on labels, so it cannot classify.")
        threshold = self._source.training_info.labeller().calibration.threshold(target_precision)
        questions = []
        for text, pair, where in with_pairs(texts, pairs):
            if pair is not None and not isinstance(text, str):
                raise ConfigError(f"{where} must be a text, since it has a pair.")
            questions.append(text if pair is None else text + PAIR_JOINER + pair)
        replies = self.batch(questions, choices=["labels"], temperature=0, n=1)
        answers = [reply.classification or Classification() for reply in replies]
        return [replace(answer, needs_review=not answer.labels or answer.confidence < threshold) for answer in answers]

    def predict(self, table: Any, **keys: Any) -> Any:
        """A copy of a DataFrame, a Dataset or a list, with the columns that `tune run predict` adds."""
        return predict_table(self, self._source.training_info if self._as_trained else TrainingInfo(), table, keys)

    def _replies(self, prompts: list[Prompt], batch_size: int) -> list[Any]:
        decoder, blank = self._decoder, [Answer("", "")] * self._decoder.form.n
        replies = [list(map(Reply.of, answers or blank)) for answers in decoder.answers(prompts, batch_size)]
        if decoder.form.grammar and (cut := sum(reply.cut_short for several in replies for reply in several)):
            notice(f"{cut} answer(s) cut short, and so not valid. Raise max_new_tokens.")
        return replies if decoder.form.n > 1 else [first for [first] in replies]

    def _prepare(self, questions: Iterable[Question], keys: dict[str, Any]) -> list[Prompt]:
        """Set the decoder to `keys`, and tokenize."""
        source, (asked, others) = self._source, split_keys(keys)
        system, tools, chat, seed = others.values()
        generation = asked.for_model(source, self._as_trained, chat)
        self._decoder.sampling, self._decoder.form = generation.sampling(seed), generation.form(source)
        info = source.training_info if self._as_trained else None
        prompter = Prompter(source.tokenizer, info, system, chat, generation.template_args, source.context_length)
        prompts = []
        for number, question in enumerate(questions, 1):
            where = f"Prompt {number}"
            if isinstance(question, dict):
                prompts.append(prompter.of_row({"tools": tools} | question, where))
            else:
                prompts.append(prompter.of("" if is_missing(question) else question, tools=tools))
            if prompts[-1].ids:
                check_prompt(prompts[-1].ids, source.context_length, where)
            source.check_tokens([prompts[-1].ids], where)
        return prompts


def load_source(source: Any, device: Any, dtype: Any, as_trained: bool = True) -> Model | EncoderModel:
    """What `load` gives, for a model that has been opened."""
    if source.kind == "encoder":
        return EncoderModel(source, as_trained)
    return Model(source, load_for_decoding(source, device, dtype), as_trained)


def load(
    model: str | os.PathLike[str],
    *,
    device: Any = None,
    dtype: Any = "auto",
    adapter: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    as_trained: bool = True,
    revision: str | None = None,
) -> Any:
    """Load anything that `model=` takes. It is asked as it was trained, unless `as_trained` is false."""
    device = get_device(device, decoding=True)
    dtype = get_dtype(dtype, device)
    name = at_revision(os.fspath(model), revision)
    source = open_model(name, os.fspath(adapter) if adapter else None, trust_remote_code, for_decoding=True)
    return load_source(source, device, dtype, as_trained)
