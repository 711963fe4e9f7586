"""Open a GGUF file for the CPU decoder by what the file itself says, without transformers."""

import functools
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

from torch import Tensor

from lowprec.architectures.spec import ModelSpec
from lowprec.gguf.presets import read_sampling
from lowprec.gguf.read import GgufModel
from lowprec.gguf.tokenizer import GgufTokenizer
from lowprec.gguf.vocabulary import SUPPRESSED_KEY, read_stop_tokens, tokenizer_parts
from lowprec.models.reading import reading
from lowprec.models.source import ByRole, ModelSource, Source
from lowprec.quant import Blocks
from lowprec.training_info.info import TrainingInfo


class GgufSource(Source):
    """It is also the model's tensors by role. `open_whole` gives transformers' view, if that is ever asked for."""

    def __init__(self, name: str, file: GgufModel, keys: list[str], open_whole: Callable[[], ModelSource]) -> None:
        self.name, self._file, self.keys, self._open_whole = name, file, keys, open_whole
        self._spec = file.family.spec(file.values)
        self.tokenizer = GgufTokenizer(*tokenizer_parts(name, file.metadata))
        if len(self.tokenizer) > self.embedding_rows:
            raise ValueError("it has more tokens than embeddings")
        self.generation_config = SimpleNamespace(
            eos_token_id=read_stop_tokens(file.metadata),
            suppress_tokens=file.metadata.get(SUPPRESSED_KEY),
            **read_sampling(file.metadata),
        )
        self.training_info = TrainingInfo.from_gguf(file.metadata, name)

    @functools.cached_property
    def whole(self) -> ModelSource:
        return self._open_whole()

    @property
    def spec(self) -> ModelSpec:
        return self._spec

    @property
    def context_length(self) -> int:
        return self._spec.context

    @property
    def embedding_rows(self) -> int:
        return self._file.values["vocab_size"]

    def weight_files(self) -> list[Path]:
        return self._file.paths

    def weights_by_role(self) -> ByRole:
        return self

    def read(self, key: str) -> Tensor | Blocks:
        with reading(self._file.path):
            return self._file.read(key, blocks=True)
