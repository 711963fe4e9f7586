"""What a result remembers of its training: plain values, in its folder or in its GGUF.

Models come from strangers too. So this names no code, model or address, and the only files that it names are its own
data, which are read only if they still have the size and the hash that it gives.
"""

import dataclasses
import json
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowprec.data.files import SUFFIXES, suffix
from lowprec.data.sources import list_files
from lowprec.data.spec import DatasetConfig, Template
from lowprec.notices import notice
from lowprec.storage import file_digest

FILE_NAME, GGUF_KEY = "lowprec_training.json", "lowprec.training"
FORMAT_VERSION = 1
MAX_LABELS = 5000
_MAX_BYTES = 8_000_000


@dataclass(frozen=True)
class Reading:
    """How a dataset's records become conversations."""

    system: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    column_map: dict[str, str] = field(default_factory=dict)
    template: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def keys_of(cfg: DatasetConfig) -> dict[str, Any]:
        optional = {"template_args": cfg.template_args or {}, "column_map": cfg.column_map or {}}
        return {"system": cfg.system or None, "template": cfg.templates, **optional}

    def section(self, **more: Any) -> DatasetConfig:
        return DatasetConfig(
            system=self.system,
            template_args=self.template_args or None,
            column_map=self.column_map or None,
            template=Template(**self.template) if self.template else None,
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
class Remembered(Reading):
    """Empty for a model that lowprec did not fine-tune. docs/finetune.md gives the format."""

    labels: list[str] | None = None
    calls_tools: bool = False
    metric: list[str] = field(default_factory=list)  # built-in ones only
    generation: dict[str, Any] = field(default_factory=dict)
    # Paths stay out of a GGUF, which is made to be passed on.
    training_data: StoredData | None = None
    validation_data: StoredData | None = None
    val_fraction: float = 0.0
    seed: int = 0

    @classmethod
    def of(cls, dataset: DatasetConfig, held_out: DatasetConfig | None, val_fraction: float, seed: int) -> "Remembered":
        """Of a run on these sections. `Run` adds what it knows."""
        data = {"training_data": StoredData.of(dataset), "validation_data": held_out and StoredData.of(held_out)}
        return cls(**cls.keys_of(dataset), **data, val_fraction=val_fraction, seed=seed)  # type: ignore[arg-type]

    def of_prompts_only(self) -> "Remembered":
        """For data that holds no examples to learn, such as pairs, and so cannot be read again as such."""
        columns = {role: column for role, column in self.column_map.items() if role not in ("chosen", "rejected")}
        return dataclasses.replace(self.without_paths(), column_map=columns)

    def without_paths(self) -> "Remembered":
        return dataclasses.replace(self, training_data=None, validation_data=None, val_fraction=0.0, seed=0)

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=1)

    def save(self, folder: Path) -> None:
        if self != Remembered():
            (folder / FILE_NAME).write_text(self.to_json() + "\n", encoding="utf-8")

    @classmethod
    def from_gguf(cls, metadata: dict[str, Any], name: str) -> "Remembered":
        return cls.from_json(metadata[GGUF_KEY], name).without_paths() if GGUF_KEY in metadata else cls()

    @classmethod
    def from_folder(cls, folder: Path) -> "Remembered":
        if not (path := folder / FILE_NAME).is_file():
            return cls()
        with path.open("rb") as file:
            return cls.from_json(file.read(_MAX_BYTES + 1), str(path))

    @classmethod
    def from_json(cls, text: Any, where: str) -> "Remembered":
        """The model works without it, so one that cannot be read costs only a notice."""
        try:
            if len(text) > _MAX_BYTES:
                raise ValueError(f"it is over {_MAX_BYTES:,} bytes")
            if (stored := json.loads(text))["format_version"] > FORMAT_VERSION:
                raise ValueError("a newer lowprec wrote it")
            remembered = _as(cls, stored)
            remembered.section()  # a dataset section makes its own checks
            for data in filter(None, (remembered.training_data, remembered.validation_data)):
                data.dataset()
            if not isinstance(remembered.generation.get("json_schema"), dict | None):
                raise ValueError("its json_schema names a file")
            if remembered.seed < 0 or not 0 <= remembered.val_fraction < 1:
                raise ValueError("its split is impossible")
            return remembered
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            notice(f"Not using what {where} remembers of its training: {str(error)!r:.200}.")
            return cls()


def _as(kind: Any, value: Any) -> Any:
    """A JSON value as the type that its field declares, or a TypeError. Keys that have no field are passed over."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # each is `X | None`
        return None if value is None else _as(arguments[0], value)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = typing.get_type_hints(kind)
        return kind(**{name: _as(fields[name], item) for name, item in value.items() if name in fields})  # type: ignore[operator]
    if origin is list and isinstance(value, list):
        return [_as(arguments[0], item) for item in value]
    if origin is dict and isinstance(value, dict):
        return {name: _as(arguments[1], item) for name, item in value.items()}
    if kind is Any or type(value) is kind or (kind is float and type(value) is int):
        return value
    raise TypeError(f"{value!r:.40} is of the wrong type")
