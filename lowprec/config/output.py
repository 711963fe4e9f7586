"""A run's output folder: chosen, guarded against loss, and locked."""

import contextlib
import itertools
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from lowprec.config.interpolation import map_text
from lowprec.config.parse import to_yaml
from lowprec.config.redact import redact
from lowprec.config.schema import Key, to_tree
from lowprec.errors import ConfigError
from lowprec.notices import is_main_process
from lowprec.paths import listed_sources, user_path
from lowprec.storage import ignore_in_uploads, whole_file

_STAMP = "# lowprec config, format 1"
_LOCK = ".lock"
JOURNAL = ".answers.jsonl"  # those of an unfinished run
_PREDICTIONS = [f"predictions.{suffix}" for suffix in ("csv", "tsv", "xlsx", "json", "ndjson", "parquet")]
_WEIGHTS = ("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json")
_RESULT = (
    *("report.json", "report.html", "adapter", "model.gguf", "Modelfile", "config.json", "generation_config.json"),
    *("lowprec_training.json", "lowprec_run.json", "lowprec.json", "predictions.jsonl"),
    *("reference_predictions.jsonl", "answer.gbnf", "answer_schema.json", "suspects.csv"),
    *("modules.json", "1_Pooling", "3_Dense", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("lowprec_classifier.json", "vocab.txt"),
    *_WEIGHTS,
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "additional_chat_templates", "*processor_config.json"),
)
# What a run writes, and so all that overwrite=true removes.
_WRITTEN = ("recipe.yaml", "metrics.jsonl", "checkpoints/step-*", ".best.safetensors", JOURNAL, *_PREDICTIONS, *_RESULT)
_SET_ASIDE = "superseded"
_LOGS = ("tensorboard", "wandb", _SET_ASIDE)  # other programs use these names, so they are ours only beside recipe.yaml
# These hold paths on this machine, rows of the data, or digests of them.
_PRIVATE = (
    *("recipe.yaml", "report.html", "predictions.jsonl", "suspects.csv", "lowprec_run.json", "checkpoints", ".partial"),
    *_LOGS,
)


class _HasWeights(Protocol):
    def weight_files(self) -> Any: ...


@dataclass(frozen=True)
class Output:
    """A run's folder, and the config that it was started with."""

    path: Path  # None only from `open_output(..., optional=True)` with no output_dir
    config: dict[str, Any]
    earlier_config: str | None = None  # the recipe.yaml of the run that this one continues

    def result_files(self) -> list[Path]:
        return [path for pattern in _RESULT for path in sorted(self.path.glob(pattern))]

    def weight_files(self) -> list[Path]:
        return [path for pattern in _WEIGHTS for path in sorted(self.path.glob(pattern))]

    def set_aside(self, paths: list[Path]) -> Path:
        """Move what is no longer this folder's result into a new folder within it, and give that."""
        candidates = (self.path / _SET_ASIDE / str(number) for number in itertools.count(1))
        folder = next(path for path in candidates if not path.exists())
        for path in paths:
            (target := folder / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        if self.earlier_config:
            _write(folder / "recipe.yaml", self.earlier_config)
        return folder

    def keep_private(self) -> None:
        """For a folder that holds a model: let an upload of it pass over what belongs to the run."""
        ignore_in_uploads(self.path, _PRIVATE)

    def write_report(self, report: dict[str, Any]) -> None:
        """Write `report.json`, if the run has a folder."""
        if self.path is not None:
            text = json.dumps(_finite(report), indent=2, ensure_ascii=False, default=str)
            _write(self.path / "report.json", redact(text) + "\n")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write(path: Path, text: str) -> None:
    with whole_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def _written(folder: Path) -> list[Path]:
    patterns = (*_WRITTEN, *_LOGS) if _is_ours(folder) else _WRITTEN
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _is_ours(folder: Path) -> bool:
    config = folder / "recipe.yaml"
    return config.is_file() and config.read_bytes().startswith(_STAMP.encode())


def _results(folder: Path) -> list[str]:
    """Names whose loss would matter. A run that failed at its start leaves none."""
    held = [p for p in _written(folder) if (any(p.iterdir()) if p.is_dir() else p.exists() and p.stat().st_size)]
    names = dict.fromkeys(path.relative_to(folder).parts[0] for path in held)
    return [name for name in names if name != "recipe.yaml" or not _is_ours(folder)]


def _inputs(tree: dict[str, Any]) -> dict[str, Path]:
    named = {key: tree.get(key) for key in ("model", "adapter", "reference")}
    named |= {f"{name}.teacher": section.get("teacher") for name, section in tree.items() if isinstance(section, dict)}
    for folder in (user_path(name) for name in list(named.values()) if isinstance(name, str)):
        for settings in (folder / "adapter_config.json", folder / "adapter" / "adapter_config.json"):
            with contextlib.suppress(OSError, ValueError, AttributeError):  # opening the model reports those
                named["its adapter's base"] = json.loads(settings.read_bytes()).get("base_model_name_or_path")
        for record in (folder, folder / "state", folder.parent):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                if base := json.loads((record / "lowprec_run.json").read_bytes()).get("base_model"):
                    named["its adapter's base"] = base
                    break
    named["prompts_file"] = tree.get("prompts_file")
    for key, section in tree.items():
        if isinstance(section, dict) and isinstance(source := section.get("source"), str):
            names = enumerate(listed_sources(source), 1)
            named |= {
                f"{key}.source" if number == 1 else f"file {number} of {key}.source": name for number, name in names
            }
    return {key: user_path(value).resolve() for key, value in named.items() if isinstance(value, str)}


def _continues(cfg: Any, folder: Path, resume: bool) -> bool:
    """Whether the run resumes the one in `folder`, as opposed to a checkpoint from elsewhere or nothing."""
    if not resume:
        return False
    checkpoint = getattr(cfg, "resume_from_checkpoint", None)
    if isinstance(checkpoint, str):
        return user_path(checkpoint).resolve().is_relative_to(folder.resolve())
    results = _results(folder)
    return "checkpoints" in results or (_is_ours(folder) and "report.json" not in results)


def _refuse_loss(cfg: Any, folder: Path, resume: bool) -> None:
    written = [path.resolve() for path in _written(folder)]
    for key, path in _inputs(to_tree(cfg)).items():
        is_model = path == folder.resolve() and not key.endswith(".source")
        if path.exists() and (is_model or any(path.is_relative_to(entry) for entry in written)):
            raise ConfigError(f"output_dir={folder} holds this run's input ({key}). Choose another output_dir.")
    results = _results(folder)
    if results and not cfg.overwrite and not _continues(cfg, folder, resume):
        can_resume = not {"checkpoints", JOURNAL}.isdisjoint(results) and hasattr(cfg, "resume_from_checkpoint")
        raise ConfigError(
            f"output_dir={folder} already holds results ({', '.join(results[:3])}). Choose another output_dir, "
            f"{'continue that run with resume_from_checkpoint=true, ' if can_resume else ''}"
            "or replace them with overwrite=true."
        )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The operating system holds the lock, so it ends with its process, however that dies."""
    try:
        held = FileLock(folder / _LOCK).acquire(timeout=0.2)
    except Timeout:
        raise ConfigError(f"Another run is using output_dir={folder}. Wait for it, or choose another.") from None
    with held:
        yield


def check_output(cfg: Any, resume: bool = False) -> None:
    """Raise what `open_output` would, without writing anything."""
    if cfg.output_dir is None or not is_main_process():  # another rank would find rank 0's own lock
        return
    folder = user_path(cfg.output_dir)
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    except OSError as error:
        raise ConfigError(f"Cannot use output_dir={folder}: {error.strerror}. Choose another.") from None
    if not existing.is_dir():
        raise ConfigError(f"Cannot use output_dir={folder}: {existing} is a file. Choose another.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise ConfigError(f"Cannot use output_dir={folder}: {existing} is not writable. Choose another.")
    with _locked(folder) if (folder / _LOCK).exists() else contextlib.nullcontext():
        _refuse_loss(cfg, folder, resume)


def fresh_folder(recipe: str) -> Path:
    runs = Path("runs")
    runs.mkdir(exist_ok=True)
    numbers = [path.name.removeprefix(f"{recipe}-") for path in runs.glob(f"{recipe}-*")]
    candidates = itertools.count(max((int(n) for n in numbers if n.isdecimal()), default=0) + 1)
    while True:
        with contextlib.suppress(FileExistsError):  # another run took the number
            (folder := runs / f"{recipe}-{next(candidates)}").mkdir()
            return folder


def _clear(folder: Path) -> None:
    for path in _written(folder):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    with contextlib.suppress(OSError):  # absent, or it holds something of the user's
        (folder / "checkpoints").rmdir()


@contextlib.contextmanager
def _saved_config(path: Path, text: str) -> Iterator[str | None]:
    """Write the config. If the run is then refused, the run that it meant to continue gets its own back."""
    earlier = path.read_text(encoding="utf-8") if _is_ours(path.parent) else None
    _write(path, text)
    try:
        yield earlier
    except ConfigError:
        if earlier is not None:
            _write(path, earlier)
        raise


@contextlib.contextmanager
def open_output(
    cfg: Any, recipe: str, *, resume: bool = False, optional: bool = False, models: Iterable[_HasWeights] = ()
) -> Iterator[Output]:
    """Claim `cfg.output_dir`, or a fresh `runs/<recipe>-<n>`, and write `recipe.yaml` there.

    With `optional`, a run that names no output_dir gets no folder. Under torchrun, call it on rank 0 only.
    The weights of `models` are fetched first, so that a failed download does not cost what overwrite=true removes.
    """
    for source in models:
        source.weight_files()
    tree = map_text(to_tree(cfg), Key(Any), lambda text, *_: redact(text))
    tree["recipe"] = tree.get("recipe") or recipe
    if cfg.output_dir is None and optional:
        yield Output(None, tree)  # type: ignore[arg-type]
        return
    check_output(cfg, resume)
    try:
        folder = fresh_folder(recipe) if cfg.output_dir is None else user_path(cfg.output_dir)
        created = cfg.output_dir is None or not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot create {error.filename}: {error.strerror}. Set another output_dir.") from None
    with _locked(folder):
        try:
            _refuse_loss(cfg, folder, resume)  # again, now that no other run can change the answer
            if not _continues(cfg, folder, resume):
                _clear(folder)
            # Without these keys, the saved file starts from the beginning and can never touch this run's results.
            unset = {"output_dir": None, "overwrite": False, "resume_from_checkpoint": False}
            repeatable = tree | {key: value for key, value in unset.items() if key in tree}
            with _saved_config(folder / "recipe.yaml", f"{_STAMP}\n{to_yaml(repeatable, type(cfg))}") as earlier:
                yield Output(folder, tree | {"output_dir": str(folder)}, earlier)
        except BaseException:
            if created and folder.is_dir() and {path.name for path in folder.iterdir()} <= {"recipe.yaml", _LOCK}:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        finally:
            with contextlib.suppress(OSError):  # Windows keeps an open file; a leftover blocks nothing
                (folder / _LOCK).unlink()
