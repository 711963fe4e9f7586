"""The safetensors or pickle files of a model folder, here or on the hub, as tensors by their stored keys."""

import functools
import json
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from lowprec import hub
from lowprec.errors import ConfigError
from lowprec.models.reading import reading
from lowprec.notices import notice_once

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_COMPARED_ROWS = 8192  # of two embeddings at a time


def has_weights(names: Iterable[str]) -> bool:
    """Whether those files include a whole model's weights."""
    return any(name.removesuffix(".index.json") in _WEIGHT_FILES for name in names)


def _unpickle(path: Path, device: str) -> dict[str, Tensor]:
    return torch.load(path, map_location=device, weights_only=True, mmap=zipfile.is_zipfile(path))


def _outline(path: Path) -> dict[str, Tensor]:
    """A file's tensors on the meta device. What safetensors holds as no ordinary float is given as integers."""
    if path.suffix != ".safetensors":
        return {key: value.to("meta") for key, value in _unpickle(path, "meta").items()}
    with safe_open(path, "pt", backend="pread") as file:
        parts = {key: file.get_slice(key) for key in file.offset_keys()}
        return {
            key: torch.empty(part.get_shape(), dtype=_FLOATS.get(part.get_dtype(), torch.int64), device="meta")
            for key, part in parts.items()
        }


class WeightFiles:
    def __init__(self, name: str, folder: Path, repo: str | None) -> None:
        self.name, self.folder, self._repo = name, folder, repo
        self._names = self._file_names([path.name for path in folder.iterdir()])
        if repo and not self._names:
            self._names = self._file_names(hub.list_files(repo))
        if not self._names:
            raise ConfigError(f"{name} has no weights: there is no {' or '.join(_WEIGHT_FILES)}.")

    def _file_names(self, present: list[str]) -> list[str]:
        for name in _WEIGHT_FILES:
            if name in present:
                if f"{name}.index.json" in present and any("-of-" in file for file in present):
                    notice_once(
                        f"{self.name} holds {name} and shards too. As in transformers, the shards are not used."
                    )
                return [name]
            if (index := self.folder / f"{name}.index.json").is_file():
                with reading(index):
                    return sorted(map(str, set(json.loads(index.read_bytes())["weight_map"].values())))
        return []

    def _absent(self) -> list[str]:
        return [name for name in self._names if not (self.folder / name).is_file()]

    @property
    def need_download(self) -> bool:
        return bool(self._repo and self._absent())

    def paths(self) -> list[Path]:
        if self._repo and self._absent():
            hub.fetch_files(self._repo, self.folder, self._names)
        if absent := self._absent():
            raise ConfigError(f"{self.name} lacks its file {absent[0]}. Download or copy it again.")
        return [self.folder / name for name in self._names]

    @functools.cached_property
    def _contents(self) -> dict[str, tuple[Path, Tensor]]:
        contents: dict[str, tuple[Path, Tensor]] = {}
        for path in self.paths():
            with reading(path):
                contents |= {key: (path, tensor) for key, tensor in _outline(path).items()}
        return contents

    def outline(self) -> dict[str, Tensor]:
        """Every stored tensor, on the meta device."""
        return {key: tensor for key, (_, tensor) in self._contents.items()}

    def reader(self) -> Callable[[str], Tensor]:
        unpickled = functools.lru_cache(maxsize=1)(_unpickle)

        def read(key: str) -> Tensor:
            path, _ = self._contents[key]
            with reading(path):
                if path.suffix != ".safetensors":
                    return unpickled(path, "cpu")[key].clone()
                with safe_open(path, "pt", backend="pread") as file:
                    return file.get_tensor(key)

        return read

    def same(self, first: str, second: str) -> bool:
        """Whether two stored tensors of one shape have the same values, found without holding either whole."""
        shape = self._contents[first][1].shape
        parts = (
            [slice(start, start + _COMPARED_ROWS) for start in range(0, shape[0], _COMPARED_ROWS)] if shape else [()]
        )
        return all(torch.equal(self._rows(first, rows), self._rows(second, rows)) for rows in parts)

    def _rows(self, key: str, rows: slice | tuple) -> Tensor:
        path, _ = self._contents[key]
        with reading(path):
            if path.suffix != ".safetensors":
                return _unpickle(path, "cpu")[key][rows].float()
            with safe_open(path, "pt") as file:  # mapped, so only these rows are read
                return file.get_tensor(key)[rows].float()
