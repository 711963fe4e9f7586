"""The sweep's results as docs/model_types.csv and the counts in docs/models.md."""

import collections
import csv
import re
from pathlib import Path

import transformers

_PAGE = Path(__file__).parents[2] / "docs" / "models.md"
_START, _END = "<!-- sweep -->", "<!-- end of sweep -->"
PASSES, UNPACKED = "Passes", "Passes, with one example in each pass"
REFUSED, PARTLY = "Refused, with the reason", "Passes, but for bf16 or a recipe, which is refused"
UNBUILT, FAILS = "Not checked: no tiny model of it runs in transformers", "Fails"
OPEN = (UNBUILT, FAILS)


def verdict(result: dict) -> str:
    problems = result["problems"]
    if not problems:
        return PASSES if result["packs"] else UNPACKED
    if problems.keys() & {"build", "measure_stock"}:
        return UNBUILT
    if any(text.startswith("failed") for text in problems.values()):
        return FAILS
    return REFUSED if "open" in problems or "full" in problems else PARTLY


def write(results: dict[str, dict]) -> None:
    verdicts = {kind: verdict(result) for kind, result in sorted(results.items())}
    with _PAGE.with_name("model_types.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("model_type", "result"), *verdicts.items()])
    counts = collections.Counter(verdicts.values())
    rows = [f"| With transformers {transformers.__version__} | Of {len(results)} types |", "|---|---|"]
    rows += [f"| {name} | {counts[name]} |" for name in (PASSES, UNPACKED, PARTLY, REFUSED, UNBUILT, FAILS)]
    page = _PAGE.read_text(encoding="utf-8")
    _PAGE.write_text(re.sub(f"(?s){_START}.*{_END}", "\n".join([_START, *rows, _END]), page), encoding="utf-8")
