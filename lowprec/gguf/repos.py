"""Choose one model in a hub repository of GGUF files: `OWNER/REPO:Q4_K_M`, or `OWNER/REPO/FILE.gguf`."""

import collections
from pathlib import Path
from typing import NamedTuple

from lowprec import hub
from lowprec.errors import ConfigError, RunError
from lowprec.gguf.names import is_gguf, models_among, parts_of, quantization_of
from lowprec.paths import at_revision, split_revision

_OTHER_WEIGHTS = (".safetensors", "pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin")


class Choice(NamedTuple):
    repo: str
    wanted: str | None = None  # a quantization or a file; None asks for the only model there


def parse_choice(name: str) -> Choice | None:
    """None unless `name` picks something out of a repository."""
    name, revision = split_revision(name)
    at = f"@{revision}" if revision else ""
    repo, colon, wanted = name.partition(":")
    repo = repo.removeprefix("hf.co/")  # as Ollama writes it
    if colon and repo.count("/") == 1:
        return Choice(repo + at, wanted.strip())
    if is_gguf(name) and name.count("/") > 1:
        owner, repo, file = name.split("/", 2)
        return Choice(f"{owner}/{repo}{at}", file)
    return None


def holds_only_ggufs(files: list[str]) -> bool:
    return bool(models_among(files)) and not any(file.endswith(_OTHER_WEIGHTS) for file in files)


def fetch_gguf(choice: Choice, folder: Path | None = None, token: str | None = None) -> Path:
    """Download the chosen model's parts into `folder`, or else the hub's cache, and give the first."""
    try:
        files = hub.list_files(choice.repo, token)
    except (ConfigError, RunError):  # what was fetched before still opens with no connection
        if len(_matches(choice.wanted, files := hub.cached_files(choice.repo))) != 1:
            raise
    return [hub.fetch_file(choice.repo, part, folder, token) for part in _parts(choice, files)][0]


def _matches(wanted: str | None, files: list[str]) -> list[str]:
    if wanted is None:
        return models_among(files)
    if is_gguf(wanted):
        return parts_of(wanted)[:1] if wanted in files else []
    label = wanted.upper().replace("FP16", "F16").replace("FP32", "F32")
    labels = {name: quantization_of(name) or "" for name in models_among(files)}
    exact = [name for name, its in labels.items() if its and its == label]
    return exact or [name for name, its in labels.items() if its == f"UD-{label}"]


def _parts(choice: Choice, files: list[str]) -> list[str]:
    repo, models, matches = choice.repo, models_among(files), _matches(choice.wanted, files)
    if len(matches) == 1:
        if absent := [part for part in parts_of(matches[0]) if part not in files]:
            raise ConfigError(f"{repo} lacks {absent[0]}, which is a part of that model. Fetch it, or choose another.")
        return parts_of(matches[0])
    if not models:
        raise ConfigError(f"{repo} has no GGUF model. Give its name alone, as {repo}.")
    problem = f"has no {choice.wanted!r}" if not matches else f"holds {len(matches)} {choice.wanted or 'GGUF'} models"
    uses = collections.Counter(map(quantization_of, models))
    labels = {name: quantization_of(name) for name in matches or models}
    options = [f":{label}" if label and uses[label] == 1 else f"/{name}" for name, label in labels.items()]
    bare, revision = split_revision(repo)
    example = at_revision(bare + options[0], revision)
    raise ConfigError(f"{repo} {problem}. Choose one, as in {example}, from: {', '.join(options)}")
