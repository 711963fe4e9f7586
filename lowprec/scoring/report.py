"""report.html: one page with no script and nothing to fetch. The template escapes every value."""

import json
import math
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import yaml

from lowprec.config.output import Output
from lowprec.scoring.scores import Prediction, Scores, format_score

Line = dict[str, Any]  # of metrics.jsonl
LOGGED_BY_THE_LOOP = ("step", "lr", "grad_norm", "tokens", "computed_tokens", "seconds")

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 468, 10, 196  # of the plot, in report.html's 480 x 236 view box
_MOST_POINTS = 400
_MOST_WRONG, _MOST_CONFUSIONS = 200, 20
_OPENING_SHARE = 0.1  # of a loss curve, which may be left above the chart


def _ticks(low: float, high: float, smallest: float = 0) -> list[float]:
    """Round values, a few of them, from at most `low` to at least `high`."""
    rough = max((high - low or abs(high) or 1) / 4, smallest)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [gap * n for n in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def _in_view(losses: list[float]) -> list[float]:
    """The losses without the first few, if those are so high that the rest would look flat beneath them."""
    later = losses[math.ceil(len(losses) * _OPENING_SHARE) :]
    dwarfed = len(later) > 1 and max(losses) - max(later) > 2 * (max(later) - min(later)) > 0
    return [loss for loss in losses if loss <= max(later)] if dwarfed else losses


def _chart(title: str, points: list[tuple[float, float]], from_zero: bool) -> dict[str, Any]:
    size = -(-len(points) // _MOST_POINTS)
    runs = (points[start : start + size] for start in range(0, len(points), size))
    points = [(fmean(x for x, _ in run), fmean(y for _, y in run)) for run in runs]
    values = [y for _, y in points]
    highest, values = max(values), _in_view(values) if title.endswith("loss") else values
    across, up = _ticks(0, points[-1][0], 1), _ticks(0 if from_zero else min(values), max(values))

    def place(value: float, ticks: list[float], start: int, end: int) -> float:
        return round(start + (value - ticks[0]) / (ticks[-1] - ticks[0]) * (end - start), 1)

    return {
        "title": title if size == 1 else f"{title} (means of {size} steps)",
        "axis": "step",
        "note": f"from {highest:.3g}, above the chart" if highest > up[-1] * (1 + 1e-9) > 0 else "",
        "points": [
            (place(x, across, _LEFT, _RIGHT), place(y, up, _BOTTOM, _TOP), f"step {x:g}: {y:.4g}") for x, y in points
        ],
        "across": [(place(tick, across, _LEFT, _RIGHT), f"{tick:,.0f}") for tick in across],
        "up": [(place(tick, up, _BOTTOM, _TOP), f"{tick:.5g}") for tick in up],
    }


def _coverage_chart(scores: Scores) -> dict[str, Any] | None:
    points = [(100 * coverage, 100 * precision) for coverage, precision in scores.precision_by_coverage()]
    if not points:
        return None
    points = [*points[: -1 : -(-len(points) // _MOST_POINTS)], points[-1]]
    chart = _chart("Precision against coverage", points, from_zero=False)
    labels = (f"the surest {x:.0f}% of answers: {y:.1f}% right" for x, y in points)
    chart["points"] = [(x, y, label) for (x, y, _), label in zip(chart["points"], labels, strict=True)]
    return chart | {"note": "% right", "axis": "% of the answers, the surest first"}


def _objectives_metrics(metrics: list[Line]) -> list[str]:
    names = dict.fromkeys(name for line in metrics for name in line)
    return [name for name in names if name not in ("loss", "val_loss", *LOGGED_BY_THE_LOOP)]


def _mistake(prediction: Prediction) -> dict[str, Any]:
    case, answer = prediction.case, prediction.answer
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in case.expected_calls]
    return {
        "prompt": case.messages[-1]["content"],
        "expected": "\n".join([case.expected, *calls]).strip(),
        "completion": answer.text + ("…" if answer.cut_short else ""),
        "score": prediction.first_score,
        "confidence": prediction.classification and prediction.classification.confidence,
    }


def _render(
    path: Path, config: dict[str, Any], scores: Scores | None, before: Sequence[float] = (), **values: Any
) -> None:
    """`before` has each case's first score from the model that this one is compared with."""
    if scores:
        worse = [_mistake(prediction) | {"before": then} for prediction, then in scores.worse_than(before)]
        values |= {"worse": worse[:_MOST_WRONG], "worse_count": len(worse)}
        wrong = scores.wrong()
        values |= {"labels": scores.by_label(), "wrong": map(_mistake, wrong[:_MOST_WRONG]), "wrong_count": len(wrong)}
        values |= {"confusions": scores.confusions()[:_MOST_CONFUSIONS], "coverage": _coverage_chart(scores)}
    source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True).render(
        **values,
        format_score=format_score,
        most_wrong=_MOST_WRONG,
        model=config.get("model"),
        config=yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def write_page(
    path: Path,
    report: dict[str, Any],
    metrics: list[Line],
    samples: list[dict[str, str]],
    config: dict[str, Any],
    scores: Scores | None = None,
    answers: Sequence[dict[str, Any]] = (),
    before: Sequence[float] = (),
) -> None:
    """The page of a fine-tune."""

    def series(key: str) -> list[tuple[float, float]]:
        return [(line["step"], line[key]) for line in metrics if key in line]

    scored = {f"val_{name}": f"Validation {name}" for name in report.get("scores", ())}
    speeds = [(line["step"], line["tokens"] / line["seconds"]) for line in metrics if "seconds" in line]
    curves = [
        *((title, series(key), False) for key, title in scored.items()),
        ("Validation loss", series("val_loss"), False),
        ("Training loss", series("loss"), False),
        *((name, series(name), False) for name in _objectives_metrics(metrics) if name not in scored),
        ("Learning rate", series("lr"), True),
        ("Tokens per second", speeds, True),
    ]
    charts = [_chart(*curve) for curve in curves if curve[1]]
    models = {"Fine-tuned": "", "Untuned": "initial_"}
    _render(
        path,
        config,
        scores,
        before,
        kind="Fine-tune",
        report=report,
        models=models,
        charts=charts,
        samples=samples,
        answers=answers,
    )


def write_scores(output: Output, report: dict[str, Any], scores: Scores, reference: Scores | None = None) -> None:
    """Write an evaluation's predictions.jsonl and report.html. `report` may have `reference_scores` to show beside."""
    scores.write_predictions(output.path)
    models = {"Model": "", "Reference": "reference_"}
    _render(
        output.path / "report.html",
        output.config,
        scores,
        reference.first_scores if reference else (),
        kind="Evaluation",
        report=report,
        models=models,
    )
