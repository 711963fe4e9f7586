"""An encoder to ask: it embeds texts and, if it has a head, gives their labels."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lowprec.chat.messages import is_missing
from lowprec.chat.prompts import read_prompt
from lowprec.chat.templates import check_text
from lowprec.data.texts import PAIR_JOINER, Encoded
from lowprec.decoding.generation import Generation
from lowprec.decoding.replies import Question, Reply, split_keys
from lowprec.encoders.runtime import Embedder
from lowprec.errors import ConfigError
from lowprec.labels.calibration import check_precision
from lowprec.labels.classification import Classification, Outputs
from lowprec.labels.head import LabelHead
from lowprec.models.encoder_source import AnyEncoder
from lowprec.notices import notice, notice_once
from lowprec.predicting.frames import predict_table
from lowprec.readers.frames import rows_of
from lowprec.readers.json_files import as_record
from lowprec.training_info.info import TrainingInfo
from lowprec.training_info.prompter import Prompter

_TEXTS_AT_ONCE = 4096  # whose tokens and embeddings are in memory


def head_outputs(head: LabelHead, embeddings: np.ndarray, texts: Sequence[Encoded]) -> Outputs:
    tokens, are_truncated = [len(text.ids) for text in texts], [text.is_truncated for text in texts]
    return Outputs(head.logits(embeddings), head.similarities(embeddings), tokens, are_truncated)


def require_head(source: AnyEncoder) -> LabelHead:
    if source.head is None:
        raise ConfigError(
            f"{source.name} is an encoder with no labels, so it only embeds texts. To teach it labels: "
            f"tune run finetune --config task model={source.name} dataset.source=FILE"
        )
    return source.head


def check_label_keys(generation: Generation, labels: Sequence[str]) -> None:
    """A classifier gives its likeliest label whatever the sampling, and cannot be held to other answers."""
    generation.sampling(0)
    choices = generation.choice_list(labels)
    if generation.json_schema is not None or (choices and set(choices) != set(labels)):
        raise ConfigError("A classifier chooses among its own labels. Remove choices and json_schema.")


class TextReader(Prompter):
    """Finds the text, or the pair of texts, in what a user asks an encoder."""

    def __init__(self, source: AnyEncoder, as_trained: bool = True) -> None:
        info = source.training_info
        self._name, self._takes_pairs = source.name, info.takes_pairs
        super().__init__(None, info if as_trained else TrainingInfo(column_map=info.column_map))

    def __call__(self, question: Question | None, pair: str | None, where: str) -> str | tuple[str, str] | None:
        """None for a blank one."""
        if isinstance(question, dict):
            row = as_record(question, where)
            messages = self._conversation(
                row, {name: cell for name, cell in row.items() if not is_missing(cell)}, where
            )
            pair = self._pair_of(row, where) if pair is None else pair
        elif isinstance(question, str | list):
            messages = [self._framed(message) for message in read_prompt(question).messages]
        elif is_missing(question):
            messages = []
        else:
            raise ConfigError(f"{where} must be a text, a list of messages or a row, not {question!r:.40}.")
        text = next((turn["content"] for turn in reversed(messages) if turn["role"] == "user"), "")
        if not isinstance(pair, str | None):
            raise ConfigError(f"{where}: its pair must be a text, not {pair!r:.40}.")
        if not check_text(text + (pair or ""), where).strip():
            return None
        if not self._takes_pairs:
            if pair is not None:
                raise ConfigError(f"{self._name} was trained on single texts, so it takes no pairs.")
            return text
        if pair is None:
            text, joiner, pair = text.partition(PAIR_JOINER)
            if not joiner:
                raise ConfigError(f"{where}: {self._name} takes a pair of texts. Put a blank line between the two.")
        return text, pair


class EncoderModel:
    """It runs on the CPU, from the weights as they are stored, and answers one call at a time."""

    def __init__(self, source: AnyEncoder, as_trained: bool = True) -> None:
        self._source, self._read = source, TextReader(source, as_trained)
        self._embedder = Embedder(source.encoder_weights())
        self.tokenizer, self.labels = source.tokenizer, source.labels
        self.width, self.max_tokens = source.encoder_spec.width, source.tokenizer.max_tokens

    def embed_tokens(self, texts: Sequence[Encoded]) -> np.ndarray:
        types = [text.types for text in texts] if self._embedder.spec.token_types > 1 else None
        return self._embedder.embed([text.ids for text in texts], types, [text.prompt_length for text in texts])

    def outputs(self, texts: Sequence[Encoded]) -> Outputs:
        return head_outputs(require_head(self._source), self.embed_tokens(texts), texts)

    def embed(self, texts: str | Iterable[str], kind: str = "document") -> np.ndarray:
        """float32 [texts, width], pooled as the model's files say. `kind` chooses the prompt: document or query."""
        if isinstance(texts, str):
            return self.embed([texts], kind)[0]
        texts, cut = _checked(rows_of(texts)), 0
        parts = [self.embed_tokens(self.tokenizer.encode([], kind))]
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            encoded = self.tokenizer.encode(texts[start : start + _TEXTS_AT_ONCE], kind)
            parts.append(self.embed_tokens(encoded))
            cut += sum(text.is_truncated for text in encoded)
        self._notice_truncated(cut)
        return np.concatenate(parts)

    def _notice_truncated(self, count: int) -> None:
        if count:
            notice(f"{count:,} text(s) are longer than the {self.max_tokens:,} tokens that are read of each.")

    def classify(
        self, texts: Any, pairs: Iterable[str | None] | None = None, *, target_precision: float | None = None
    ) -> list[Classification]:
        """The labels of each text, conversation or row, with their probabilities. A blank one gets none."""
        labeller = self._source.training_info.labeller(require_head(self._source))
        check_precision(target_precision)
        asked = [self._read(question, pair, where) for question, pair, where in with_pairs(texts, pairs)]
        given = [text for text in asked if text is not None]
        answers: list[Classification] = []
        for start in range(0, len(given), _TEXTS_AT_ONCE):
            outputs = self.outputs(self.tokenizer.encode(given[start : start + _TEXTS_AT_ONCE]))
            answers += labeller.classify(outputs, target_precision)
        upcoming, blank = iter(answers), Classification(is_multi_label=labeller.is_multi_label)
        return [blank if text is None else next(upcoming) for text in asked]

    def batch(self, prompts: Iterable[Question], batch_size: int = 16, **keys: Any) -> list[Any]:
        """What `chat` gives for each of `prompts`, or for each row of a table. A blank one gets an empty answer."""
        generation, others = split_keys(keys)
        check_label_keys(generation, require_head(self._source).labels)
        if others["system"] or others["tools"]:
            notice_once("system and tools are not used: a classifier reads only the text.")
        answers = self.classify(prompts)
        self._notice_truncated(sum(answer.is_truncated for answer in answers))
        replies = [Reply.of_labels(answer) for answer in answers]
        return replies if generation.n == 1 else [[reply] * generation.n for reply in replies]

    def predict(self, table: Any, **keys: Any) -> Any:
        """A copy of a DataFrame, a Dataset or a list, with the columns that `tune run predict` adds."""
        return predict_table(self, self._source.training_info, table, keys)

    def chat(self, prompt: Question, **keys: Any) -> Any:
        """The label, as a text that also has its `confidence`, `probabilities` and `needs_review`."""
        if self._read(prompt, None, "The prompt") is None:
            raise ConfigError("The prompt is empty. Give a text to classify.")
        return self.batch([prompt], **keys)[0]

    def stream(self, prompt: Question, **keys: Any) -> Iterator[str]:
        """The label, in one piece."""
        if keys.get("n", 1) != 1:
            raise ConfigError("stream gives one answer. For several, use chat or batch.")
        return iter([self.chat(prompt, **keys)])


def with_pairs(texts: Any, pairs: Iterable[str | None] | None) -> Iterator[tuple[Any, str | None, str]]:
    """Each question with its second text, if it has one, and its name for a message."""
    if isinstance(texts, str | dict) or isinstance(pairs, str):
        raise ConfigError("Give a list of texts. For one, use chat.")
    questions = list(rows_of(texts))
    seconds: list[Any] = [None] * len(questions) if pairs is None else [each or "" for each in rows_of(pairs)]
    if len(seconds) != len(questions):
        raise ConfigError(f"There are {len(questions):,} texts and {len(seconds):,} pairs. Give one for each.")
    return ((question, seconds[row], f"Text {row + 1}") for row, question in enumerate(questions))


def _checked(texts: Iterable[Any]) -> list[str]:
    listed = list(texts)
    for number, text in enumerate(listed, 1):
        if not isinstance(text, str):
            raise ConfigError(f"Text {number} is {text!r:.40}. Give a list of texts.")
        check_text(text, f"Text {number}")
    return listed
