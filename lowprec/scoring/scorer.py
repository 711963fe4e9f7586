"""Ask a model a dataset's questions, and score its answers."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from lowprec.chat.prompts import Prompt
from lowprec.config.schema import setting
from lowprec.config.values import from_json
from lowprec.data import DatasetConfig, Examples
from lowprec.data.cases import Case
from lowprec.data.load import load_examples
from lowprec.data.questions import Seen
from lowprec.data.search_pairs import SearchPairs
from lowprec.decoding.answers import Answer
from lowprec.decoding.decoder import Decoder
from lowprec.decoding.encoder import check_label_keys
from lowprec.decoding.generation import Generation
from lowprec.decoding.request import check_prompt
from lowprec.errors import ConfigError
from lowprec.labels.classification import Classification, Outputs, labels_text
from lowprec.labels.fitting import unit
from lowprec.models.source import ModelSource
from lowprec.notices import notice, shows_bars
from lowprec.predicting.journal import Journal
from lowprec.scoring.label_stats import OVERALL
from lowprec.scoring.metrics import METRICS, load_metrics, said
from lowprec.scoring.ranking import DEPTH, RANKING_METRICS, rank
from lowprec.scoring.scores import Prediction, Scores
from lowprec.shell import quoted
from lowprec.training_info.answer_defaults import USUAL_NEW_TOKENS, room_for
from lowprec.training_info.info import TrainingInfo
from lowprec.training_info.prompter import Prompter

_BATCH_SIZE = 16
_COMPARED_WHOLE = (
    "exact_match",
    "json",
    "field_f1",
    "tool_call",
)  # by these, an answer far longer than the expected one is wrong


@dataclass(kw_only=True)
class ScoringConfig:
    """The keys `metric` and `generation`, for a recipe's `Config` to inherit. docs/scoring.md describes them."""

    metric: list[str] | None = setting(
        None, "How answers are scored: exact_match, json, number, f1, ... or FILE.py:FUNCTION", common=True
    )
    generation: Generation | None = setting(None, "How the answers to score are written")
    corpus: DatasetConfig | None = setting(None, "More documents, against which an embedder's queries are ranked")

    def with_trained_metric(self, info: TrainingInfo, quietly: bool = False) -> "ScoringConfig":
        """With the metric of the run that trained the model, unless one is set. `metric=[]` sets none."""
        metric = self.metric
        built_in = [name for name in info.metric if name in METRICS]  # a model never names code to run
        if metric is None and built_in:
            metric = built_in
        if metric != self.metric and not quietly:
            notice(
                f"Scoring by {', '.join(built_in)}, as the run that trained the model did. "
                f"{quoted('metric=[]')} would not."
            )
        return ScoringConfig(metric=metric, generation=self.generation, corpus=self.corpus)

    def schemas(self, info: TrainingInfo) -> dict[str, Any]:
        """For `load_examples`: the schema that expected answers are checked against."""
        if self.generation and (self.generation.choices or self.generation.json_schema is not None):
            return {"schema": self.generation.schema()}
        return {"earlier_schema": info.generation.get("json_schema")}

    def scorer(
        self, source: ModelSource, examples: Examples | None, seed: int, as_trained: bool = True
    ) -> "BaseScorer | None":
        """None without a metric. `examples` must have been loaded with `keep_cases`."""
        kind = RankingScorer if isinstance(examples, SearchPairs) else _SCORERS[source.kind]
        if kind is not RankingScorer and (self.corpus or not RANKING_METRICS.keys().isdisjoint(self.metric or ())):
            raise ConfigError("corpus, ndcg, recall and mrr are for an embedder, with held-out queries and documents.")
        metric = self.metric or kind.default_metrics(source.training_info)
        if self.generation and not metric:
            raise ConfigError("generation is for the answers that are scored. Set a metric, such as exact_match.")
        if self.metric and examples is None:
            raise ConfigError("metric needs held-out data. Set dataset_val.source or, to fine-tune, val_fraction.")
        cfg = ScoringConfig(metric=metric, generation=self.generation, corpus=self.corpus)
        return kind(cfg, source, examples, seed, as_trained) if metric and examples else None


def case_prompt(case: Case, examples: Examples, source: ModelSource, generation: Generation) -> Prompt:
    """The question of one of `examples`, as the model is asked it. Raises ConfigError if it is too long."""
    arguments = examples.answers.template_args | (generation.template_args or {})
    prompt = Prompter(source.tokenizer, template_args=arguments).of(case.messages, tools=case.tools)
    check_prompt(prompt.ids, source.context_length, f"{case.where}: the prompt")
    return dataclasses.replace(prompt, may_call=prompt.may_call or examples.answers.calls_tools)


class BaseScorer(abc.ABC):
    """A dataset's cases, and the metrics to judge answers by. Making one makes every check, and needs no weights."""

    def __init__(
        self, cfg: ScoringConfig, source: ModelSource, examples: Examples, seed: int = 0, as_trained: bool = True
    ) -> None:
        self.examples = examples
        self.journal: Journal | None = None  # keeps slow answers as they are made, for a run that is resumed
        self.metrics, self._given = load_metrics(cfg.metric or ()), cfg.generation or Generation()
        self._cases = [case for case in examples.cases() if case]
        if len(self._cases) < len(examples):
            raise ConfigError(
                "metric needs questions and their answers, and this data was read as plain text. Say which columns "
                "they are, as in dataset.column_map.input=text dataset.column_map.output=label."
            )
        self._learned = (source.training_info.run.seen or Seen()).has_learned(examples.questions).tolist()

        for case in self._cases:
            for metric in self.metrics:
                metric.check(case)
        for metric in self.metrics:
            if metric.trl_function:
                metric.trl_function.check(list(dict.fromkeys(name for case in self._cases for name in case.record)))
        if METRICS["tool_call"] in self.metrics and not any(case.expected_calls for case in self._cases):
            raise ConfigError("metric=tool_call finds no call in the expected answers. Choose another metric.")

    @staticmethod
    def default_metrics(info: TrainingInfo) -> list[str]:
        """For a config that sets none."""
        return []

    @property
    def generation_keys(self) -> dict[str, Any]:
        """Those that were set, as plain values that name no file."""
        return self._given.plain_keys()

    @property
    @abc.abstractmethod
    def cached_tokens(self) -> int:
        """The most that the model holds at once."""

    @abc.abstractmethod
    def score(self, model: Any, folder: Path | None = None, name: str = "predictions.jsonl") -> Scores:
        """Ask the model. With a `folder`, the answers are written there."""

    def _prediction(self, case: Case, answer: Answer, classification: Classification | None = None) -> Prediction:
        return Prediction(case, answer, {metric.name: metric(answer, case) for metric in self.metrics}, classification)


class Scorer(BaseScorer):
    """Scores any causal LM that has the tokenizer of `source`."""

    def __init__(
        self, cfg: ScoringConfig, source: ModelSource, examples: Examples, seed: int = 0, as_trained: bool = True
    ) -> None:
        super().__init__(cfg, source, examples)
        length = room_for(int(examples.trained.max()))
        if not all(metric.is_built_in and metric.name in _COMPARED_WHOLE for metric in self.metrics):
            length = max(length, USUAL_NEW_TOKENS)
        asked = dataclasses.replace(
            self._given, template_args=examples.answers.template_args | (self._given.template_args or {})
        )
        self._generation = generation = asked.for_model(source, as_trained, usual_new_tokens=length)
        self._sampling, self._form = generation.sampling(seed), generation.form(source, examples.answers.choices)
        self._labels = self._known_labels(source, examples)
        self._prompts = [case_prompt(case, examples, source, generation) for case in self._cases]

    def _known_labels(self, source: ModelSource, examples: Examples) -> frozenset[str] | None:
        """The answers that are valid, if the expected ones are labels."""
        expected = {said(case.expected) for case in self._cases}
        choices = self._generation.choice_list(source.training_info.labels or examples.answers.choices)
        if choices and (missing := sorted(expected - set(choices))):
            notice(f"{len(missing):,} expected answer(s), such as {missing[0]!r:.60}, are not among the choices.")
        trained = source.training_info.labels or []
        are_labels = examples.answers.are_classes or examples.answers.are_mostly_among(trained)
        if not (choices or (are_labels and self.metrics[0].name in ("exact_match", *OVERALL))):
            return None
        return frozenset(choices or [*expected, *trained])

    @property
    def cached_tokens(self) -> int:
        """The most that a decoder holds at once."""
        longest = max(len(prompt.ids) for prompt in self._prompts) + self._sampling.max_new_tokens
        return longest * min(_BATCH_SIZE, len(self._prompts) * self._form.n)

    def answers(self, model: Any, share: slice = slice(None)) -> Iterator[list[Answer]]:
        """Those of what `load_for_decoding` gave, or of any transformers model, to that share of the cases."""
        rows = range(len(self._cases))[share]
        made = dict(self._answers_as_finished(model, rows))
        return (made[row] for row in rows)

    def _answers_as_finished(self, model: Any, rows: Sequence[int]) -> Iterator[tuple[int, list[Answer]]]:
        decoder = Decoder(model, self._form.tokenizer, self._sampling, self._form)
        answers = decoder.answers_as_finished([self._prompts[row] for row in rows], _BATCH_SIZE)
        for place, several in tqdm(answers, "Answering", len(rows), False, delay=1, disable=not shows_bars()):
            yield rows[place], several

    def judge(self, answers: Iterable[list[Answer]]) -> Scores:
        """Score the answers to all the cases."""
        by_case = [
            [self._prediction(case, each, each.classification) for each in several]
            for case, several in zip(self._cases, answers, strict=True)
        ]
        threshold = self._form.labeller.calibration.threshold() if self._form.labeller else None
        return Scores(by_case, self._labels, self._learned, threshold=threshold)

    def score(self, model: Any, folder: Path | None = None, name: str = "predictions.jsonl") -> Scores:
        """With a `folder`, the answers are written there: those made so far, if Ctrl-C or an error ends it."""
        saved = self.journal or ()
        made = {row: from_json(list[Answer], several) for file, row, several in saved if file == name}
        try:
            for row, several in self._answers_as_finished(model, sorted(set(range(len(self._cases))) - made.keys())):
                made[row] = several
                if self.journal is not None:
                    self.journal.append([[name, row, list(map(dataclasses.asdict, several))]])
            scores = self.judge(made[row] for row in range(len(made)))
        except BaseException:
            if folder and made:
                cases = enumerate(self._cases)
                unscored = [[Prediction(case, each, {}) for each in made.get(row, ())] for row, case in cases]
                Scores(unscored, learned=self._learned).write_predictions(folder, name)
                notice(f"The answers to {len(made):,} of {len(self._cases):,} examples are in {folder / name}.")
            raise
        if folder:
            scores.write_predictions(folder, name)
        return scores


class LabelScorer(BaseScorer):
    """Scores an encoder's labels, on `LabelledTexts`."""

    def __init__(
        self, cfg: ScoringConfig, source: ModelSource, examples: Any, seed: int = 0, as_trained: bool = True
    ) -> None:
        super().__init__(cfg, source, examples)
        self._source, self._rows, info = source, examples.rows, source.training_info
        check_label_keys(self._given, info.labels or ())
        if examples.has_pairs != info.takes_pairs:
            theirs = "pairs of texts" if info.takes_pairs else "single texts"
            raise ConfigError(f"{self._cases[0].where} is unlike the model's {theirs}. Check column_map.pair.")
        if unknown := sorted({label for row in self._rows for label in row.labels} - set(info.labels or ())):
            notice(f"{len(unknown):,} expected label(s), such as {unknown[0]!r:.60}, are not among the model's.")

    @staticmethod
    def default_metrics(info: TrainingInfo) -> list[str]:
        return ["micro_f1", "exact_match"] if info.multi_label else ["exact_match"]

    @property
    def cached_tokens(self) -> int:
        return int(self.examples.lengths.max())

    def judge_outputs(self, outputs: Outputs) -> Scores:
        """With the calibration that the source has now. Several labels are compared as JSON lists."""
        labeller, by_case = self._source.training_info.labeller(), []
        for row, answer in zip(self._rows, labeller.classify(outputs), strict=True):
            expected = labels_text(row.labels, labeller.is_multi_label or len(row.labels) != 1)
            text = labels_text(answer.labels, labeller.is_multi_label)
            case = dataclasses.replace(row.case, expected=expected)
            by_case.append([self._prediction(case, Answer(text, text), answer)])
        return Scores(by_case, frozenset(labeller.labels), self._learned, threshold=labeller.calibration.threshold())

    def score(self, model: Any, folder: Path | None = None, name: str = "predictions.jsonl") -> Scores:
        scores = self.judge_outputs(model.outputs([row.encoded for row in self._rows]))
        if folder:
            scores.write_predictions(folder, name)
        return scores


class RankingScorer(BaseScorer):
    """Ranks each distinct query of `SearchPairs` against its dataset's documents, and those of the `corpus`."""

    def __init__(
        self, cfg: ScoringConfig, source: ModelSource, examples: Any, seed: int = 0, as_trained: bool = True
    ) -> None:
        queries = examples.subset(np.sort(np.unique(examples.questions, return_index=True)[1]))
        super().__init__(cfg, source, queries)
        if cfg.generation or any(metric.name not in RANKING_METRICS for metric in self.metrics):
            raise ConfigError(f"An embedder writes nothing. Its metrics are {', '.join(RANKING_METRICS)}.")
        documents = list(examples.documents)
        if cfg.corpus:
            if cfg.corpus.source == DatasetConfig.source:
                raise ConfigError("corpus has no source of its own. Set corpus.source.")
            more: Any = load_examples(
                cfg.corpus, source.tokenizer, source.context_length, keep_template=True, form="corpus"
            )
            known = {row.case.expected for row in documents}
            documents += [row for row in more.documents if row.case.expected not in known]
        self.texts = [*queries.rows, *documents]
        self._relevant = [examples.relevant[question] for question in queries.questions.tolist()]
        if len(documents) <= DEPTH:
            notice(
                f"There are only {len(documents)} documents to rank, so recall is always 1. corpus.source adds more."
            )

    @staticmethod
    def default_metrics(info: TrainingInfo) -> list[str]:
        return list(RANKING_METRICS)

    @property
    def cached_tokens(self) -> int:
        return max(len(row.encoded.ids) for row in self.texts)

    def judge_embeddings(self, embeddings: np.ndarray) -> Scores:
        """From those of `texts`."""
        queries, documents = np.split(unit(embeddings), [len(self._cases)])
        texts = [row.case.expected for row in self.texts[len(self._cases) :]]
        rankings = zip(self._cases, rank(queries, documents, self._relevant, texts), strict=True)
        return Scores([[self._prediction(case, ranking)] for case, ranking in rankings], learned=self._learned)

    def score(self, model: Any, folder: Path | None = None, name: str = "predictions.jsonl") -> Scores:
        scores = self.judge_embeddings(model.embed_tokens([row.encoded for row in self.texts]))
        if folder:
            scores.write_predictions(folder, name)
        return scores


_SCORERS: dict[str, type[BaseScorer]] = {"causal_lm": Scorer, "encoder": LabelScorer}  # by `ModelSource.kind`
