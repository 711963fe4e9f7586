"""A model that is one GGUF file, or that `llama-gguf-split` has spread over several."""

from pathlib import Path

import numpy as np

from lowprec.errors import ConfigError
from lowprec.gguf.container import Container
from lowprec.gguf.names import parts_of


class Parts:
    """The tensors of all parts, of which `path` is any, and the first one's metadata. Damage raises ValueError."""

    def __init__(self, path: Path) -> None:
        given = Container(path)
        count = max(1, given.metadata.get("split.count", 1))
        self.paths = [path.with_name(name) for name in parts_of(path.name)] if count > 1 else [path]
        if len(self.paths) != count:
            raise ConfigError(
                f"{path} is one of {count} parts, and the others are found by their names. "
                f"Name them NAME-00001-of-{count:05}.gguf and so on, in one folder."
            )
        if absent := [part for part in self.paths if not part.is_file()]:
            raise ConfigError(f"{path} is one of {count} parts, and {absent[0].name} is not beside it. Fetch that too.")
        files = [given if part == path else Container(part) for part in self.paths]
        for number, file in enumerate(files):
            if count > 1 and (file.metadata.get("split.no"), file.metadata.get("split.count")) != (number, count):
                raise ValueError(f"{file.path.name} is not part {number + 1} of {count}")
        self.metadata = files[0].metadata
        self.unknown = {name: type for file in files for name, type in file.unknown.items()}
        self._holders = {name: file for file in files for name in file.tensors}
        self.tensors = {name: file.tensors[name] for name, file in self._holders.items()}
        if len(self.tensors) != sum(len(file.tensors) for file in files):
            raise ValueError("two of its parts hold the same tensor")

    def read(self, name: str) -> np.ndarray:
        """A tensor's bytes, a row of them for each of its rows."""
        return self._holders[name].read(name)
