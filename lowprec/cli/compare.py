"""`tune compare`: runs side by side, and whether one is really better than another."""

import collections
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowprec.cli.keys import flattened
from lowprec.config.yaml_text import read_yaml
from lowprec.errors import ConfigError
from lowprec.paths import user_path
from lowprec.readers.json_files import read_json_lines

_FIGURES = ("val_loss", "loss", "kl_divergence", "bytes", "scored_examples")
_SIGNIFICANT = 0.05
_CELL = 70  # characters

Line = dict[str, Any]  # of predictions.jsonl


@dataclass(frozen=True)
class _Run:
    name: str
    settings: dict[str, Any]
    report: dict[str, Any]
    examples: dict[str, list[Line]]  # by question and expected answer

    @classmethod
    def open(cls, name: str) -> "_Run":
        folder = user_path(name)
        try:
            report = json.loads((folder / "report.json").read_bytes())
        except (OSError, ValueError):
            raise ConfigError(
                f"{name} has no readable report.json. Give the output folder of a finished run."
            ) from None
        tree = read_yaml(folder / "recipe.yaml") if (folder / "recipe.yaml").is_file() else {}
        settings = {key: value for key, value in flattened(tree) if not isinstance(value, dict)}
        return cls(name, settings, report, _examples(folder / "predictions.jsonl") if "scores" in report else {})


def _examples(path: Path) -> dict[str, list[Line]]:
    """Those that the model was trained on would flatter it, so they are left out."""
    examples = collections.defaultdict(list)
    for _, line in read_json_lines(path) if path.is_file() else ():
        if not line.get("trained_on"):
            examples[json.dumps([line.get("prompt"), line.get("expected")])].append(line)
    return examples


def _shown(value: Any) -> str:
    """On one line, with nothing that could drive the terminal."""
    if isinstance(value, float):
        return f"{value:.4g}"
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)
    text = "".join(char if char.isprintable() else "?" for char in text)
    return text if len(text) <= _CELL else f"{text[: _CELL - 1]}…"


def _print_table(rows: list[list[str]], indent: str = "") -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _print_runs(runs: list[_Run]) -> None:
    """A setting is shown if it differs among the runs that have it."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    differing = [key for key in keys if len({str(run.settings[key]) for run in runs if key in run.settings}) > 1]
    results = [
        run.report.get("scores", {}) | {key: run.report[key] for key in _FIGURES if key in run.report} for run in runs
    ]
    names = list(dict.fromkeys(name for result in results for name in result))
    rows = [["run", *differing, *names]]
    for run, result in zip(runs, results, strict=True):
        values = [run.settings.get(key, "-") for key in differing] + [result.get(name, "-") for name in names]
        rows.append([run.name, *map(_shown, values)])
    _print_table(rows)


def paired_test(differences: Sequence[float]) -> tuple[str, float]:
    """The test's name and its two-sided p-value, for the examples' differences in score."""
    from scipy import stats

    changed = [difference for difference in differences if difference]
    if not changed:
        return "McNemar's exact test", 1.0
    if set(changed) <= {-1, 1}:
        return "McNemar's exact test", stats.binomtest(changed.count(1), len(changed)).pvalue
    return "Wilcoxon's signed-rank test", stats.wilcoxon(changed).pvalue


def _print_pair(first: _Run, other: _Run, tests: int, most_rows: int) -> None:
    shared = [key for key in first.examples if key in other.examples]
    by_example = [first.examples[shared[0]][0], other.examples[shared[0]][0]] if shared else [{}]
    metrics = [*first.report.get("scores", ()), "exact_match"]
    metric = next((name for name in metrics if all(name in line for line in by_example)), None)
    if metric is None:
        print(f"\n{other.name} and {first.name} share no scored examples. Evaluate both on one file to test them.")
        return

    def score(run: _Run, key: str) -> float:
        return sum(line[metric] for line in run.examples[key]) / len(run.examples[key])

    differences = {key: score(other, key) - score(first, key) for key in shared}
    test, p = paired_test(list(differences.values()))
    mean = sum(differences.values()) / len(shared)
    # Bonferroni's correction, since one of many runs will look better by luck.
    if p * tests < _SIGNIFICANT:
        verdict = f"{other.name if mean > 0 else first.name} is better"
    else:
        verdict = "The difference could be chance"
    among = f", one of {tests} tests" if tests > 1 else ""
    print(f"\n{other.name} against {first.name}: {metric} {mean:+.4f} on {len(shared):,} shared examples.")
    print(f"{verdict} (p = {p:.2g} by {test}{among}).")
    for better, worse, sign in ((other, first, 1), (first, other, -1)):
        keys = [key for key, difference in differences.items() if difference * sign > 0]
        print(f"Better in {better.name}: {len(keys):,}")
        lines = [(better.examples[key][0], worse.examples[key][0]) for key in keys[:most_rows]]
        rows = [[good.get("prompt"), good.get("expected"), bad.get("completion")] for good, bad in lines]
        if rows:
            _print_table([["prompt", "expected", worse.name], *([*map(_shown, row)] for row in rows)], "  ")


def compare_runs(names: Sequence[str], most_rows: int = 10) -> None:
    if most_rows < 0:
        raise ConfigError(f"--rows must be at least 0, not {most_rows}.")
    runs = [_Run.open(name) for name in names]
    _print_runs(runs)
    for other in runs[1:]:
        if runs[0].examples or other.examples:
            _print_pair(runs[0], other, len(runs) - 1, most_rows)
