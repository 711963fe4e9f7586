"""Open a GGUF file for the CPU decoder by what the file itself says, without transformers."""

import functools
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from lowprec.data.remembered import Remembered
from lowprec.gguf.presets import read_sampling
from lowprec.gguf.read import GgufModel
from lowprec.gguf.tokenizer import GgufTokenizer
from lowprec.gguf.vocabulary import SUPPRESSED_KEY, read_stop_tokens, tokenizer_parts
from lowprec.models.locating import locate, may_name_a_gguf
from lowprec.models.reading import reading
from lowprec.models.source import ModelSource
from lowprec.quant import Blocks


def open_for_decoding(name: str, adapter: str | None = None, trust_remote_code: bool = False) -> ModelSource:
    """As `open_model`, for `load_for_decoding` only. A GGUF opens seconds sooner, with a plainer tokenizer."""
    name = os.fspath(name)
    if may_name_a_gguf(name) and not adapter and (path := locate(name, trust_remote_code)[0]).is_file():
        with reading(path):
            file = GgufModel(name, path)
            keys = file.match_own()
            if keys and not any(map(file.is_expanded, keys)):
                file.notice_unused()
                return GgufSource(name, file, keys)
    return _open_model(name, adapter, trust_remote_code)  # which also says what is wrong or slow about a file


def _open_model(name: str, adapter: str | None = None, trust_remote_code: bool = False) -> ModelSource:
    from lowprec.models.opening import open_model

    return open_model(name, adapter, trust_remote_code)


class GgufSource(ModelSource):
    """It is also the model's tensors by role. transformers is imported only if its view of the model is asked for."""

    def __init__(self, name: str, file: GgufModel, keys: list[str]) -> None:
        self.name, self._file, self.keys = name, file, keys
        self.spec = file.family.spec(file.values)
        self.tokenizer = GgufTokenizer(*tokenizer_parts(name, file.metadata))
        if len(self.tokenizer) > self.embedding_rows:
            raise ValueError("it has more tokens than embeddings")
        self.generation_config = SimpleNamespace(
            eos_token_id=read_stop_tokens(file.metadata), **read_sampling(file.metadata)
        )
        self.generation_config.suppress_tokens = file.metadata.get(SUPPRESSED_KEY)
        self.remembered = Remembered.from_gguf(file.metadata, name)

    @functools.cached_property
    def whole(self) -> ModelSource:
        return _open_model(self.name)

    def __getattr__(self, name: str) -> Any:
        if name in ("config", "layout", "stored"):
            return getattr(self.whole, name)
        raise AttributeError(name)

    @property
    def context_length(self) -> int | None:
        return self.spec.context if self.spec else None

    @property
    def embedding_rows(self) -> int:
        return self._file.values["vocab_size"]

    def weight_files(self) -> list[Path]:
        return self._file.paths

    def read(self, key: str) -> Tensor | Blocks:
        with reading(self._file.path):
            return self._file.read(key, blocks=True)
