"""What a result remembers of its training: plain values, in its folder or in its GGUF.

`TrainingInfo` goes wherever the model goes. Its `RunRecord`, which names files and rows, stays with the run.

Models come from strangers too. So neither names code or an address, and data files are read only if they still have
the size and the hash that the record gives.
"""

import dataclasses
import json
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowprec.config.values import from_json
from lowprec.data.config import DatasetConfig, Template
from lowprec.data.labels import has_contact_details
from lowprec.data.questions import Seen
from lowprec.labels.calibration import Calibration
from lowprec.labels.classification import Labeller
from lowprec.labels.head import LabelHead
from lowprec.notices import notice
from lowprec.readers.files import SUFFIXES, suffix
from lowprec.readers.sources import list_files
from lowprec.storage import file_digest, whole_file

FILE_NAME, GGUF_KEY = "lowprec_training.json", "lowprec.training"
RUN_FILE_NAME = "lowprec_run.json"
FORMAT_VERSION, _RUN_FORMAT_VERSION = 2, 1
_MAX_BYTES, _MAX_RUN_BYTES = 8_000_000, 2_000_000_000
_UNREADABLE = (ValueError, TypeError, LookupError, RecursionError)


@dataclass(frozen=True)
class Reading:
    """How a dataset's records become conversations."""

    system: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    column_map: dict[str, str] = field(default_factory=dict)
    template: dict[str, str] = field(default_factory=dict)
    label_separator: str | None = None

    @staticmethod
    def keys_of(cfg: DatasetConfig) -> dict[str, Any]:
        optional = {"template_args": cfg.template_args or {}, "column_map": cfg.column_map or {}}
        return {
            "system": cfg.system or None,
            "label_separator": cfg.label_separator or None,
            "template": cfg.all_templates,
            **optional,
        }

    def section(self, **more: Any) -> DatasetConfig:
        return DatasetConfig(
            system=self.system,
            template_args=self.template_args or None,
            column_map=self.column_map or None,
            template=Template(**self.template) if self.template else None,
            label_separator=self.label_separator,
            **more,
        )


@dataclass(frozen=True)
class StoredFile:
    path: str
    size: int
    sha256: str

    def is_in_place(self) -> bool:
        path = Path(self.path)
        try:
            is_data = path.is_absolute() and suffix(path) in SUFFIXES and path.is_file()
            return is_data and 0 < self.size == path.stat().st_size and file_digest(path) == self.sha256
        except (OSError, ValueError):
            return False


@dataclass(frozen=True)
class StoredData(Reading):
    """A dataset of local files."""

    files: list[StoredFile] = field(default_factory=list)
    sheet: str | None = None
    max_seq_len: int | None = None
    max_examples: int | None = None

    @classmethod
    def of(cls, cfg: DatasetConfig) -> "StoredData | None":
        """None for a hub dataset."""
        paths = [path.absolute() for path in list_files(cfg.source, cfg.split).files if path.is_file()]
        files = [StoredFile(str(path), size, file_digest(path)) for path in paths if (size := path.stat().st_size)]
        limits: dict[str, Any] = {"max_seq_len": cfg.max_seq_len, "max_examples": cfg.max_examples}
        return cls(**cls.keys_of(cfg), files=files, sheet=cfg.name, **limits) if files else None

    def dataset(self) -> DatasetConfig:
        limits = {"max_seq_len": self.max_seq_len, "max_examples": self.max_examples}
        return self.section(source=self.files[0].path, name=self.sheet, **limits)


@dataclass(frozen=True)
class RunRecord:
    """What a run knows of its model that is not for others: where the data is, and which rows were learned."""

    training_data: StoredData | None = None
    validation_data: StoredData | None = None
    seen: Seen | None = None  # None in format 1 of the training info, which has the next two instead
    val_fraction: float = 0.0
    seed: int = 0
    predictions: str | None = None  # with format 1, the path of the run's held-out answers
    base_model: str | None = None  # the path of an adapter's base, if that is local
    untuned_model: str | None = None  # of an embedder: the name or the path of the model that its run began with

    def __post_init__(self) -> None:
        for data in filter(None, (self.training_data, self.validation_data)):
            data.dataset()  # a dataset section makes its own checks
        if self.seed < 0 or not 0 <= self.val_fraction < 1:
            raise ValueError("its split is impossible")

    def save(self, folder: Path) -> None:
        if self != RunRecord():
            with whole_file(folder / RUN_FILE_NAME) as file:
                stored = {"format_version": _RUN_FORMAT_VERSION, **dataclasses.asdict(self)}
                file.write(json.dumps(stored, indent=1).encode() + b"\n")

    @classmethod
    def of_folder(cls, folder: Path) -> "RunRecord | None":
        """That of a run's folder, of a checkpoint, or of the run whose `adapter` this is."""
        folder = folder.resolve()
        places = [folder, folder / "state", *([folder.parent] if folder.name == "adapter" else [])]
        path = next((place / RUN_FILE_NAME for place in places if (place / RUN_FILE_NAME).is_file()), None)
        if path is None:
            return None
        try:
            if path.stat().st_size > _MAX_RUN_BYTES:
                raise ValueError(f"it is over {_MAX_RUN_BYTES:,} bytes")
            return from_json(cls, _parsed(path.read_bytes(), _RUN_FORMAT_VERSION))
        except _UNREADABLE as error:
            notice(f"Not using {path}: {str(error)!r:.200}.")
            return None


@dataclass(frozen=True)
class TrainingInfo(Reading):
    """Empty for a model that lowprec did not fine-tune. docs/finetune.md gives the format."""

    labels: list[str] | None = None
    calls_tools: bool = False
    metric: list[str] = field(default_factory=list)  # built-in ones only
    generation: dict[str, Any] = field(default_factory=dict)
    longest_answer: int = 0  # in tokens; 0 if it was not trained on answers
    multi_label: bool = False  # whether a text may have several labels, or none
    calibration: Calibration | None = None  # of its labels' probabilities
    run: RunRecord = RunRecord()

    @classmethod
    def of(cls, dataset: DatasetConfig, held_out: DatasetConfig | None) -> "TrainingInfo":
        """Of a run on these sections. `Run` adds what it knows."""
        run = RunRecord(StoredData.of(dataset), StoredData.of(held_out) if held_out else None)
        return cls(**cls.keys_of(dataset), run=run)

    @property
    def takes_pairs(self) -> bool:
        return "pair" in self.column_map

    def labeller(self, head: LabelHead | None = None) -> Labeller:
        """For an encoder's `head`, or else for the labels that are remembered here."""
        labels, is_multi_label = (head.labels, head.is_multi_label) if head else (self.labels or [], self.multi_label)
        return Labeller(labels, self.calibration or Calibration(), is_multi_label, self.label_separator)

    def of_prompts_only(self) -> "TrainingInfo":
        """For data that holds no examples to learn, such as pairs, and so cannot be read again as such."""
        columns = {role: column for role, column in self.column_map.items() if role not in ("chosen", "rejected")}
        return dataclasses.replace(self.without_paths(), column_map=columns)

    def without_paths(self) -> "TrainingInfo":
        return dataclasses.replace(self, run=RunRecord())

    def with_run_in(self, folder: Path) -> "TrainingInfo":
        return dataclasses.replace(self, run=RunRecord.of_folder(folder) or self.run)

    def with_run_of_file(self, gguf: Path) -> "TrainingInfo":
        """With the record of the run that wrote that file, if it is still in the run's folder."""
        is_in_place = gguf.name == "model.gguf" and (gguf.parent / "recipe.yaml").is_file()
        return self.with_run_in(gguf.parent) if is_in_place else self

    def to_json(self) -> str:
        """All but the run's record."""
        values = dataclasses.asdict(self.without_paths())
        del values["run"]
        return json.dumps({"format_version": FORMAT_VERSION, **values}, indent=1)

    def texts_carried(self) -> list[str]:
        """For a user who is about to pass the model on: which of their own texts go with it."""
        named = [("the system prompt", self.system)]
        named += [(f"the {role} template", text) for role, text in self.template.items()]
        texts = [f"{name} ({text!r:.60})" for name, text in named if text]
        for name, listed in (("labels", self.labels), ("choices", self.generation.get("choices"))):
            if isinstance(listed, list) and listed not in ([], ["labels"], ["any"]):
                texts.append(f"{len(listed):,} {name} ({textwrap.shorten(', '.join(map(repr, listed)), 100)})")
        others = {
            "the JSON schema": self.generation.get("json_schema"),
            "the stop texts": self.generation.get("stop"),
            "the chat template's arguments": self.template_args,
            f"the names of columns ({', '.join(self.column_map.values())})": self.column_map,
        }
        return texts + [name for name, value in others.items() if value]

    def save(self, folder: Path) -> None:
        if self.without_paths() != TrainingInfo():
            (folder / FILE_NAME).write_text(self.to_json() + "\n", encoding="utf-8")

    @classmethod
    def from_gguf(cls, metadata: dict[str, Any], name: str) -> "TrainingInfo":
        return cls.from_json(metadata[GGUF_KEY], name).without_paths() if GGUF_KEY in metadata else cls()

    @classmethod
    def from_folder(cls, folder: Path) -> "TrainingInfo":
        if not (path := folder / FILE_NAME).is_file():
            return cls().with_run_in(folder)
        with path.open("rb") as file:
            info = cls.from_json(file.read(_MAX_BYTES + 1), str(path))
        if info.run.training_data and (predictions := folder / "predictions.jsonl").is_file():
            run = dataclasses.replace(info.run, predictions=str(predictions.absolute()))
            info = dataclasses.replace(info, run=run)
        return info.with_run_in(folder)

    @classmethod
    def from_json(cls, text: Any, where: str) -> "TrainingInfo":
        """The model works without it, so one that cannot be read costs only a notice."""
        try:
            if len(text) > _MAX_BYTES:
                raise ValueError(f"it is over {_MAX_BYTES:,} bytes")
            stored = _parsed(text, FORMAT_VERSION)
            info = from_json(cls, _from_format_1(stored) if stored["format_version"] == 1 else stored | {"run": {}})
            info.section()  # a dataset section makes its own checks
            if not isinstance(info.generation.get("json_schema"), dict | None):
                raise ValueError("its json_schema names a file")
            return info
        except _UNREADABLE as error:
            notice(f"Not using what {where} remembers of its training: {str(error)!r:.200}.")
            return cls()


def _parsed(text: str | bytes, newest_version: int) -> dict[str, Any]:
    if (stored := json.loads(text))["format_version"] > newest_version:
        raise ValueError("a newer lowprec wrote it")
    return stored


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """It held the run's record too, and took any few short answers for labels."""
    run = {key: stored[key] for key in ("training_data", "validation_data", "val_fraction", "seed") if key in stored}
    were_chosen = from_json(dict[str, Any], stored.get("generation", {})).get("choices") is not None
    are_contacts = not were_chosen and has_contact_details(stored.get("labels") or ())
    return stored | {"run": run} | ({"labels": None} if are_contacts else {})
