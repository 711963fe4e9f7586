"""The answers made so far, on disk, so that a run that is killed can go on."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lowprec.config.schema import to_tree
from lowprec.errors import ConfigError
from lowprec.models.source import Source
from lowprec.storage import file_digest, writing

FORMAT_VERSION = 1
_FREE_TO_CHANGE = ("recipe", "model", "reference", "output_dir", "overwrite", "resume_from_checkpoint", "threads")


def run_identity(cfg: Any, sources: Iterable[Source], data: str) -> dict[str, Any]:
    """All that decides an answer. `data` is a digest, as the models' are, so that the files may move."""
    settings = {key: value for key, value in to_tree(cfg).items() if key not in _FREE_TO_CHANGE}
    del settings["dataset"]["source"]
    weights = [sorted(map(file_digest, source.weight_files())) for source in sources]
    return {"the data": data, "the model": weights, **settings}


class Journal:
    """Its first line says what is being answered, and each further line is a chunk of answers."""

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path, self.count = path, 0
        identity = json.loads(json.dumps({"format_version": FORMAT_VERSION} | identity, default=str))
        whole = 0  # bytes
        if path.exists():
            with path.open("rb") as file:
                for number, line in enumerate(file):
                    if not line.endswith(b"\n"):  # the run was killed while it wrote this one
                        break
                    if number == 0:
                        _check_same(json.loads(line), identity)
                    else:
                        self.count += len(json.loads(line))
                    whole += len(line)
            os.truncate(path, whole)
        if not whole:
            self._write(identity)

    def _write(self, value: Any) -> None:
        with writing(self.path.parent, self.path.name), self.path.open("a", encoding="ascii") as file:
            file.write(json.dumps(value, default=float) + "\n")

    def append(self, answers: list[Any]) -> None:
        self._write(answers)
        self.count += len(answers)

    def __iter__(self) -> Iterator[Any]:
        with self.path.open("rb") as file:
            next(file)
            for line in file:
                yield from json.loads(line)


def _check_same(saved: dict[str, Any], identity: dict[str, Any]) -> None:
    if changed := [key for key in saved | identity if saved.get(key) != identity.get(key)]:
        raise ConfigError(
            f"Cannot resume, since {changed[0]} is not what it was when the run began. "
            "Choose another output_dir, or start again with overwrite=true and no resume_from_checkpoint."
        )
