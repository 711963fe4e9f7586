"""A result's README.md, which the Hugging Face hub shows as its model card. It names no path and quotes no row."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import yaml

from lowprec.errors import ConfigError, RunError
from lowprec.models.source import Source
from lowprec.notices import notice
from lowprec.paths import is_local, split_revision, user_path
from lowprec.storage import whole_file

_MARK = "<!-- Written by lowprec. Remove this line, and lowprec leaves the file as it is. -->"
_LICENCE_KEYS = ("license", "license_name", "license_link")
_MOST_LABELS = 100
_USE = {
    "labels": 'answer = model.chat("A text to label")\nprint(answer, answer.confidence, answer.needs_review)',
    "encoder": 'vectors = model.embed(["A text", "Another"])',
    "causal_lm": 'print(model.chat("A question"))',
}


def _front_matter(readme: Path) -> dict[str, Any]:
    from huggingface_hub import metadata_load

    with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
        return metadata_load(readme) or {}
    return {}


def _ancestry(name: str) -> dict[str, Any]:
    """The base's name on the hub and its licence, as far as its own card gives them."""
    from lowprec.hub import fetch_file

    if is_local(name):
        folder = user_path(name) if user_path(name).is_dir() else user_path(name).parent
        card = _front_matter(folder / "README.md")
        return {key: card[key] for key in ("base_model", *_LICENCE_KEYS) if key in card}
    repo = "/".join(split_revision(name)[0].partition(":")[0].split("/")[:2])
    try:
        card = _front_matter(fetch_file(repo, "README.md"))
    except (ConfigError, RunError, OSError):
        card = {}
    return {"base_model": repo} | {key: card[key] for key in _LICENCE_KEYS if key in card}


def _as_code(text: Any) -> str:
    """A user's text, which Markdown then shows as it is."""
    text = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _has_new_examples(report: dict[str, Any]) -> bool:
    return "scores" in report and report.get("repeated_examples") != report["scored_examples"]


def _report_of(name: str) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        return json.loads((user_path(name) / "report.json").read_bytes())
    return {}


def _scores(report: dict[str, Any], source: Source) -> list[str]:
    when = ""
    if "format" in report and not _has_new_examples(report):  # a classifier has learned all its rows
        report, when = _report_of(source.name), ", before quantizing"
    if not _has_new_examples(report):
        return [f"Its held-out loss is {report['val_loss']:.4f}{when}."] if "val_loss" in report else []
    how = "by cross-validation" if report.get("folds") else "that it was not trained on"
    lines = [f"Measured on {report['scored_examples']:,} examples {how}{when}:", ""]
    lines += ["| Metric | Score | 95% interval |", "|---|---|---|"]
    for name, score in report["scores"].items():
        ends = report["intervals"].get(name)
        lines.append(f"| {name} | {score:.3f} | {f'{ends[0]:.3f} to {ends[1]:.3f}' if ends else ''} |")
    return lines + [f"| baseline: {name} | {score:.3f} | |" for name, score in report.get("baselines", {}).items()]


def _sections(source: Source, report: dict[str, Any], ancestry: dict[str, Any], is_gguf: bool) -> list[list[str]]:
    labels = source.training_info.labels
    base = _as_code(ancestry["base_model"]) if "base_model" in ancestry else "a local model"
    made = f"A {report['format']} GGUF of a model that comes from {base}" if is_gguf else f"A fine-tune of {base}"
    licence = ancestry.get("license_name") or ancestry.get("license")
    terms = (
        f"The base model's licence is {_as_code(licence)}." if licence else "The base model's licence was not found."
    )
    title = "A text classifier" if labels else "An embedder" if source.kind == "encoder" else "A language model"
    use = _USE["labels" if labels else source.kind]
    sections = [[f"# {title}"], [f"{made}, made with lowprec. {terms} Check it before you share or use this model."]]
    if scores := _scores(report, source):
        sections += [["## Scores"], scores]
    if labels:
        more = f", and {len(labels) - _MOST_LABELS:,} more" if len(labels) > _MOST_LABELS else ""
        sections += [["## Labels"], [", ".join(map(_as_code, labels[:_MOST_LABELS])) + more]]
    return [
        *sections,
        ["## Use"],
        ["`MODEL` is this folder, or its name on the hub."],
        ["```python", "import lowprec", "", 'model = lowprec.load("MODEL")', use, "```"],
        ["`tune run serve model=MODEL` puts it behind OpenAI's API."],
    ]


def write_card(folder: Path, source: Source, report: dict[str, Any]) -> None:
    """For the result that was made from `source`. A README.md of the user's own is left alone."""
    path = folder / "README.md"
    if path.exists() and _MARK.encode() not in path.read_bytes():
        notice(f"{path} is your own, so no model card is written.")
        return
    ancestry, is_gguf = _ancestry(source.name), "format" in report
    if not ancestry.keys() & _LICENCE_KEYS and not is_local(source.name):
        notice(f"The licence of {source.name} was not found, so {path} gives none.")
    task = "text-generation"
    if source.kind == "encoder":
        task = "text-classification" if source.training_info.labels else "sentence-similarity"
    metadata = ancestry | {"pipeline_tag": task, "tags": ["lowprec"]}
    front = yaml.safe_dump(json.loads(json.dumps(metadata, default=str)), allow_unicode=True, sort_keys=False)
    body = "\n\n".join("\n".join(lines) for lines in _sections(source, report, ancestry, is_gguf))
    with whole_file(path) as file:
        file.write(f"---\n{front}---\n{_MARK}\n\n{body}\n".encode(errors="backslashreplace"))
