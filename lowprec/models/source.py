"""A model that has been opened: all that is known of it without its weights.

What needs transformers is imported where it is used, since generating from a GGUF starts sooner without it.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import hashlib
import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch
from torch import Tensor

from lowprec.adapters.peft_folder import Adapter, read_sidecar
from lowprec.architectures.rotary import stretched_context
from lowprec.architectures.spec import ModelSpec
from lowprec.errors import ConfigError
from lowprec.formats import block_format
from lowprec.models.family import spec_of
from lowprec.models.memory import PROCESS_BYTES, ModelSize
from lowprec.models.reading import reading
from lowprec.models.stored import StoredWeights
from lowprec.paths import user_path
from lowprec.quant import Blocks
from lowprec.storage import file_digest
from lowprec.training_info.info import TrainingInfo

if TYPE_CHECKING:
    from lowprec.models.skeleton import Layout
    from lowprec.models.wrapper import Wrapper


class ByRole(Protocol):
    """A model's tensors as a ModelSpec has them: by GGUF's names, with a row for each output, and ready to use."""

    @property
    def keys(self) -> Collection[str]: ...

    def read(self, key: str) -> Tensor | Blocks: ...


class Source(abc.ABC):
    """What decoding needs to know of a model. A GGUF file can say that much without transformers."""

    kind: ClassVar[str] = "causal_lm"  # or "encoder"; the key of the tables that say how each is trained and run
    name: str
    tokenizer: Any
    generation_config: Any
    training_info: TrainingInfo

    @property
    @abc.abstractmethod
    def whole(self) -> ModelSource:
        """This model with transformers' view of it too."""

    @property
    @abc.abstractmethod
    def spec(self) -> ModelSpec | None:
        """What the model computes, if the table of architectures can say."""

    @property
    @abc.abstractmethod
    def context_length(self) -> int | None: ...

    @property
    @abc.abstractmethod
    def embedding_rows(self) -> int: ...

    @abc.abstractmethod
    def weight_files(self) -> list[Path]:
        """The files that hold the weights, downloaded if need be."""

    def require_causal(self, purpose: str) -> None:
        if self.kind != "causal_lm":
            raise ConfigError(f"{self.name} is an encoder, and {purpose} needs a causal language model.")

    def weights_by_role(self) -> ByRole | None:
        """The weights, if they are stored as our decoder takes them."""
        return None

    def check_tokens(self, texts: Iterable[Sequence[int] | Tensor], where: str) -> None:
        """Refuse a token that was added to the tokenizer and not to the embedding. `where` names the texts."""
        rows = self.embedding_rows
        if max([len(self.tokenizer) - 1, *self.tokenizer.added_tokens_decoder]) < rows:
            return
        for ids in texts:
            if len(ids) and (token := int(torch.as_tensor(ids).max())) >= rows:
                raise ConfigError(
                    f"{where} has the token {self.tokenizer.convert_ids_to_tokens(token)} (number {token}), and the "
                    f"embedding of {self.name} has only {rows} rows. Save the model again after transformers' "
                    "resize_token_embeddings(len(tokenizer)), or take that token out."
                )


@dataclasses.dataclass
class ModelSource(Source):
    """A model that has been found and checked but not loaded. With an adapter, `name` is that of its base.

    Of a model with vision or audio, `config` and `layout` are the language model's, and `wrapper` knows the rest.
    """

    name: str
    config: Any
    tokenizer: Any
    generation_config: Any
    layout: Layout
    stored: StoredWeights
    adapter: Adapter | None = None
    trust_remote_code: bool = False
    wrapper: Wrapper | None = None
    training_info: TrainingInfo = dataclasses.field(default_factory=TrainingInfo)  # saved with whatever is made of it
    peft_task: ClassVar[str] = "CAUSAL_LM"
    loads_in: ClassVar[torch.dtype | None] = None  # what a saved config tells transformers, if not the stored dtype

    @property
    def whole(self) -> ModelSource:
        return self

    def take_files(self, folder: Path, stock_tokenizer: Any) -> None:
        """Take the tokenizer of a model's or an adapter's folder, and whatever `save_files` wrote there."""
        self.tokenizer = stock_tokenizer

    def save_files(self, folder: Path) -> None:
        """Write what this kind of model keeps beside its weights, config and tokenizer."""

    def skeleton(self, dtype: torch.dtype) -> Any:
        from lowprec.models.skeleton import build_skeleton

        return build_skeleton(self.config, dtype, self.trust_remote_code, self.wrapper and self.wrapper.text_class)

    @property
    def stored_wrapper(self) -> Wrapper | None:
        """`wrapper`, unless the files hold only the language model. Results are written as the base was."""
        return self.wrapper if self.wrapper and self.stored.wrapper_rules is not None else None

    def with_weights_of(self, checkpoint: Path) -> ModelSource:
        """This model, with the weights in another folder."""
        from lowprec.models.folder_weights import FolderWeights
        from lowprec.models.weight_files import WeightFiles

        files = WeightFiles(str(checkpoint), checkpoint, None)
        stored = FolderWeights(files, self.skeleton(torch.float32), self.layout, self.wrapper)
        return dataclasses.replace(self, stored=stored, adapter=None)

    @functools.cached_property
    def spec(self) -> ModelSpec | None:
        return spec_of(self.config)

    @property
    def size(self) -> ModelSize:
        return ModelSize(self.config)

    @property
    def context_length(self) -> int | None:
        return context_length(self.config)

    @property
    def parameter_count(self) -> int:
        return self.layout.parameter_count

    def _saved_base(self) -> dict[str, Any]:
        """What a fine-tune's folder says of the blocks that it was trained on."""
        with reading(folder := user_path(self.name)):
            return read_sidecar(folder / "adapter") or read_sidecar(folder)

    @property
    def trained_on_format(self) -> str | None:
        """The block format of the base, if this is a QLoRA adapter or result, or a full fine-tune of a GGUF."""
        return self.adapter.base_format if self.adapter else self._saved_base().get("base_format")

    @property
    def trained_on(self) -> dict[str, str]:
        """The format of each weight of that base."""
        if self.adapter:
            return self.started_in | self.adapter.formats if self.adapter.base_format else {}  # a GGUF has its own
        return self._saved_base().get("grids", {})

    @property
    def started_in(self) -> dict[str, str]:
        """The format of each weight that is a GGUF's blocks, or was before a full fine-tune."""
        with reading(folder := user_path(self.name)):
            formats = self.stored.formats or read_sidecar(folder).get("grids", {})
            return {name: format for name, format in formats.items() if self.layout.is_quantizable(name)}

    @property
    def block_formats(self) -> list[str]:
        """The quantized types that a GGUF holds."""
        return list(self.stored.block_formats)

    @property
    def stored_formats(self) -> dict[str, str]:
        """The format of each weight that is read as `Blocks`: those that a GGUF holds so, and no adapter changes."""
        formats = self.stored.formats
        return {name: format for name, format in formats.items() if not (self.adapter and self.adapter.changes(name))}

    @property
    def embedding_rows(self) -> int:
        return self.config.get_text_config().vocab_size

    def weight_files(self) -> list[Path]:
        return self.stored.files()

    def digest(self) -> str:
        """A hash of the weights, the config and any adapter, which follows their content and not their place."""
        files = list(self.weight_files())
        config = files[0].parent / "config.json"
        if files[0].suffix != ".gguf" and config.exists():
            files.append(config)
        if self.adapter and self.adapter.folder:
            files += sorted(self.adapter.folder.glob("adapter_*"))
        return hashlib.sha256("".join(map(file_digest, files)).encode()).hexdigest()

    def shares_tokens(self, other: ModelSource) -> bool:
        """Whether the two models' logits mean the same tokens, but for spare ones at the end.

        One tokenizer may have added some to the other's.
        """
        ours, theirs = self.tokenizer.get_vocab().items(), other.tokenizer.get_vocab().items()
        rows = {self.embedding_rows, other.embedding_rows}
        return (ours <= theirs or theirs <= ours) and (len(rows) == 1 or min(rows) >= max(len(ours), len(theirs)))

    def shares_vocabulary(self, other: ModelSource) -> bool:
        """As `shares_tokens`, with as many logits."""
        return self.embedding_rows == other.embedding_rows and self.shares_tokens(other)

    def inference_bytes(self, dtype: torch.dtype, tokens: int) -> int:
        """About how much memory a process needs to hold the model in `dtype` with `tokens` in its cache."""
        counts = {name: math.prod(self.layout.shapes[name]) for name in self.stored_formats}
        in_blocks = sum(block_format(format).row_bytes(counts[name]) for name, format in self.stored_formats.items())
        values = self.parameter_count - sum(counts.values()) + tokens * self.size.kept_for_decoding
        return PROCESS_BYTES + in_blocks + dtype.itemsize * values


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes; None if it has no limit."""
    text = config.get_text_config()
    length = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if not length or length < 0:
        return None
    return stretched_context(getattr(text, "rope_parameters", None) or {}, length)
