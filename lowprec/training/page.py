"""report.html: one page with no script and nothing to fetch. The template escapes every value."""

import math
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import yaml

from lowprec.training.metrics import Line
from lowprec.training.passes import LOGGED_BY_THE_LOOP

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 468, 10, 196  # of the plot, in page.html's 480 x 236 view box
_MOST_POINTS = 400


def _ticks(low: float, high: float, smallest: float = 0) -> list[float]:
    """Round values, a few of them, from at most `low` to at least `high`."""
    rough = max((high - low or abs(high) or 1) / 4, smallest)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [gap * n for n in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def _chart(title: str, points: list[tuple[float, float]], from_zero: bool) -> dict[str, Any]:
    size = -(-len(points) // _MOST_POINTS)
    runs = (points[start : start + size] for start in range(0, len(points), size))
    points = [(fmean(x for x, _ in run), fmean(y for _, y in run)) for run in runs]
    values = [y for _, y in points]
    across, up = _ticks(0, points[-1][0], 1), _ticks(0 if from_zero else min(values), max(values))

    def place(value: float, ticks: list[float], start: int, end: int) -> float:
        return round(start + (value - ticks[0]) / (ticks[-1] - ticks[0]) * (end - start), 1)

    return {
        "title": title if size == 1 else f"{title} (means of {size} steps)",
        "points": [
            (place(x, across, _LEFT, _RIGHT), place(y, up, _BOTTOM, _TOP), f"step {x:g}: {y:.4g}") for x, y in points
        ],
        "across": [(place(tick, across, _LEFT, _RIGHT), f"{tick:,.0f}") for tick in across],
        "up": [(place(tick, up, _BOTTOM, _TOP), f"{tick:.5g}") for tick in up],
    }


def _objectives_metrics(metrics: list[Line]) -> list[str]:
    names = dict.fromkeys(name for line in metrics for name in line)
    return [name for name in names if name not in ("loss", "val_loss", *LOGGED_BY_THE_LOOP)]


def write_page(
    path: Path, report: dict[str, Any], metrics: list[Line], samples: list[dict[str, str]], config: dict[str, Any]
) -> None:
    def series(key: str) -> list[tuple[float, float]]:
        return [(line["step"], line[key]) for line in metrics if key in line]

    speeds = [(line["step"], line["tokens"] / line["seconds"]) for line in metrics if "seconds" in line]
    curves = [
        ("Training loss", series("loss"), False),
        ("Validation loss", series("val_loss"), False),
        *((name, series(name), False) for name in _objectives_metrics(metrics)),
        ("Learning rate", series("lr"), True),
        ("Tokens per second", speeds, True),
    ]
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True).render(
        report=report,
        charts=[_chart(*curve) for curve in curves if curve[1]],
        samples=samples,
        model=config.get("model"),
        config=yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
    )
    path.write_text(page, encoding="utf-8", errors="replace")
