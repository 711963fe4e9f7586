"""A model's scored answers, and what they add up to."""

import collections
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lowprec.data.cases import Case
from lowprec.decoding.answers import Answer
from lowprec.scoring.metrics import said
from lowprec.storage import whole_file


def _deviations(candidates: int) -> float:
    """Of a normal distribution, for 95%. Bonferroni's correction makes that hold for the best of several scores."""
    return statistics.NormalDist().inv_cdf(1 - 0.025 / candidates)


def share_interval(share: float, count: int, candidates: int = 1) -> list[float]:
    """Wilson's 95% interval for that share of `count` trials."""
    z = _deviations(candidates)
    shrink = 1 + z**2 / count
    centre = (share + z**2 / (2 * count)) / shrink
    reach = z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2) / shrink
    return [centre - reach if share > 0 else 0.0, centre + reach if share < 1 else 1.0]


def interval(values: list[float], candidates: int = 1) -> list[float] | None:
    """A 95% interval of the mean: Wilson's for answers that are right or wrong, else the normal one."""
    count, mean = len(values), statistics.fmean(values)
    if set(values) <= {0, 1}:
        return share_interval(mean, count, candidates)
    if count < 2:
        return None
    reach = _deviations(candidates) * statistics.stdev(values) / math.sqrt(count)
    return [mean - reach, mean + reach]


def format_score(score: float) -> str:
    """A score for a reader: as a percentage, if it can be a share."""
    return f"{score:.1%}" if 0 <= score <= 1 else f"{score:.4g}"


def format_interval(score: float, ends: list[float] | None) -> str:
    return format_score(score) + (f" (95% interval {format_score(ends[0])} to {format_score(ends[1])})" if ends else "")


class Prediction(NamedTuple):
    case: Case
    answer: Answer
    scores: dict[str, float]

    @property
    def first_score(self) -> float:
        return next(iter(self.scores.values()))

    def as_line(self) -> dict[str, Any]:
        """The prompt is the question's text if there is only that and a system prompt, else the messages."""
        case, answer = self.case, self.answer
        turns = [message for message in case.messages if message["role"] != "system"]
        line = {"prompt": turns[0]["content"] if len(turns) == 1 else case.messages}
        line |= {"expected": case.expected, "completion": answer.text}
        line |= {"reasoning": answer.reasoning} if answer.reasoning else {}
        if case.expected_calls or answer.tool_calls:
            line |= {"expected_tool_calls": case.expected_calls, "tool_calls": answer.tool_calls}
        return line | ({"cut_short": True} if answer.cut_short else {}) | self.scores


class LabelResult(NamedTuple):
    label: str
    answers: int
    score: float  # by the first metric
    mistaken_for: str  # the commonest other answer


@dataclass(frozen=True)
class Scores:
    """Each case's scored answers. `labels` are the known ones, if the expected answers are labels.

    `learned` flags the cases whose question the model was trained on. If there are others, every score is of those.
    """

    by_case: list[list[Prediction]]
    labels: frozenset[str] | None = None
    learned: Sequence[bool] = ()
    candidates: int = 1  # the trained models among which these very cases chose this one

    def _is_learned(self, index: int) -> bool:
        return bool(self.learned) and self.learned[index]

    def _cases(self, are_learned: bool) -> list[list[Prediction]]:
        return [several for index, several in enumerate(self.by_case) if self._is_learned(index) == are_learned]

    @property
    def _counted(self) -> list[list[Prediction]]:
        return self._cases(are_learned=False) or self.by_case

    @property
    def predictions(self) -> list[Prediction]:
        return [prediction for several in self._counted for prediction in several]

    def summary(self) -> dict[str, Any]:
        """For a report: `scores` and `intervals` by metric, and counts. A case's several answers count as one."""
        predictions = self.predictions
        values = {
            name: [statistics.fmean(each.scores[name] for each in several) for several in self._counted]
            for name in predictions[0].scores
        }
        summary = {
            "scores": {name: statistics.fmean(scores) for name, scores in values.items()},
            "intervals": {name: interval(scores, self.candidates) for name, scores in values.items()},
            "scored_examples": len(self._counted),
            "cut_short": sum(each.answer.cut_short for each in predictions),
        }
        if self.labels:
            summary["invalid_labels"] = sum(said(each.answer.text) not in self.labels for each in predictions)
            answers = collections.Counter(said(several[0].case.expected) for several in self._counted)
            summary["baselines"] = {"majority": max(answers.values()) / len(self._counted)}
        if repeats := self._cases(are_learned=True):
            summary |= {"repeated_examples": len(repeats), "repeated_scores": Scores(repeats).summary()["scores"]}
        return summary

    def __str__(self) -> str:
        summary, parts = self.summary(), []
        for name, score in summary["scores"].items():
            parts.append(f"{name} {format_interval(score, summary['intervals'][name])}")
        invalid = f"; {count:,} answer(s) are not labels" if (count := summary.get("invalid_labels")) else ""
        cut = f"; generation.max_new_tokens cut {count:,} short" if (count := summary["cut_short"]) else ""
        text = f"{', '.join(parts)} on {len(self._counted):,} examples"
        if repeats := summary.get("repeated_examples"):
            apart = ", ".join(f"{name} {format_score(score)}" for name, score in summary["repeated_scores"].items())
            if repeats == len(self.by_case):
                text += ", all of which the model was trained on"
            else:
                text += f" that are new ({apart} on {repeats:,} that the model was trained on)"
        if self.labels:
            text += f"; always giving the majority label scores {format_score(summary['baselines']['majority'])}"
        return f"{text}{invalid}{cut}"

    def by_label(self) -> list[LabelResult]:
        """The weakest first."""
        groups = collections.defaultdict(list)
        for prediction in self.predictions if self.labels else ():
            groups[said(prediction.case.expected)].append(prediction)
        results = []
        for label, group in groups.items():
            others = [answer for each in group if (answer := said(each.answer.text)) != label]
            score = statistics.fmean(each.first_score for each in group)
            results.append(LabelResult(label, len(group), score, statistics.mode(others) if others else ""))
        return sorted(results, key=lambda result: (result.score, result.label))

    def wrong(self) -> list[Prediction]:
        """Those that fall short by the first metric, the worst first."""
        predictions = self.predictions
        full_marks = max(1, *(each.first_score for each in predictions))
        return sorted(
            (each for each in predictions if each.first_score < full_marks), key=lambda each: each.first_score
        )

    def write_predictions(self, folder: Path, name: str = "predictions.jsonl") -> None:
        """Every answer, in the data's order."""
        with whole_file(folder / name) as file:
            for index, several in enumerate(self.by_case):
                mark = {"trained_on": True} if self._is_learned(index) else {}
                for prediction in several:
                    line = json.dumps(prediction.as_line() | mark, ensure_ascii=False, default=str)
                    file.write(line.encode(errors="backslashreplace") + b"\n")
