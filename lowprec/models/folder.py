"""A Hugging Face model folder, here or on the hub: its config, tokenizer and weight files."""

import contextlib
import functools
import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from lowprec import hub
from lowprec.errors import ConfigError
from lowprec.models.skeleton import Layout

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_TRUST = "needs to run Python code that comes with it. Read that code, then pass trust_remote_code=true."


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Report a library's failure to read a user's file as a ConfigError. They raise every type, `Exception` too."""
    try:
        yield
    except (ConfigError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ConfigError(f"{what} {_TRUST}") from error
        cause = " ".join(str(error).split())[:200]
        raise ConfigError(
            f"Cannot read {what}: it is incomplete or corrupt ({cause}). Download or write it again."
        ) from error


def read_config(folder: Path, name: str, trust_remote_code: bool) -> Any:
    """The config of the causal language model in `folder`."""
    path = folder / "config.json"
    if not path.is_file():
        raise ConfigError(f"{name} holds no model: it has no config.json, adapter_config.json or model.gguf.")
    with reading(path):
        values = json.loads(path.read_bytes())
        kind, has_code = values.get("model_type"), "AutoModelForCausalLM" in values.get("auto_map", {})
        if has_code and not trust_remote_code and kind not in transformers.CONFIG_MAPPING:
            raise ConfigError(f"{name} {_TRUST}")
        if not has_code and kind not in transformers.CONFIG_MAPPING:
            raise ConfigError(f"{name} has model_type {kind!r}, which transformers does not know. Upgrade it.")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if values.get("quantization_config"):
        raise ConfigError(f"{name} was quantized by another tool. Use its 16-bit original, or a GGUF file.")
    if not (has_code and trust_remote_code) and not _is_causal(config):
        what = ", ".join(config.architectures or [config.model_type])
        raise ConfigError(f"{name} ({what}) is not a causal language model. Use one such as Llama, Qwen or GPT-2.")
    if config.model_type == "gemma3":  # the larger ones come wrapped with a vision tower
        config = config.text_config
    config.name_or_path = name
    return config


def _is_causal(config: Any) -> bool:
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        return False
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return False
    return not any(name.endswith(("Classification", "QuestionAnswering")) for name in config.architectures or ())


def read_tokenizer(folder: Path, config: Any, trust_remote_code: bool) -> Any:
    with reading(f"the tokenizer of {config.name_or_path}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code
        )
    # With no files, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ConfigError(f"{config.name_or_path} has no tokenizer. Copy its tokenizer files into that folder.")
    # transformers reads this file for a model's image processor, and not for its tokenizer.
    if not tokenizer.chat_template and (path := folder / "chat_template.json").is_file():
        with reading(path):
            stored = json.loads(path.read_bytes())["chat_template"]
            named = isinstance(stored, list)
            tokenizer.chat_template = {entry["name"]: entry["template"] for entry in stored} if named else stored
    return tokenizer


def read_generation_config(folder: Path, config: Any) -> Any:
    with reading(folder / "generation_config.json"):
        if (folder / "generation_config.json").is_file():
            return transformers.GenerationConfig.from_pretrained(folder)
        return transformers.GenerationConfig.from_model_config(config)


def _unpickle(path: Path, device: str) -> dict[str, Tensor]:
    return torch.load(path, map_location=device, weights_only=True, mmap=zipfile.is_zipfile(path))


class FolderWeights:
    """The weight files of a folder. Those already here are checked at once; the hub's when they are first needed."""

    def __init__(self, folder: Path, repo: str | None, config: Any, layout: Layout, trust_remote_code: bool) -> None:
        self._folder, self._repo, self._config, self._layout = folder, repo, config, layout
        self._trust_remote_code = trust_remote_code
        self._names = self._file_names([path.name for path in folder.iterdir()])
        if repo and not self._names:
            self._names = self._file_names(hub.list_files(repo))
        if not self._names:
            raise ConfigError(f"{config.name_or_path} has no weights: there is no {' or '.join(_WEIGHT_FILES)}.")
        if not repo or not self._absent():
            self._places  # noqa: B018

    def _file_names(self, present: list[str]) -> list[str]:
        for name in _WEIGHT_FILES:
            if name in present:
                return [name]
            if (index := self._folder / f"{name}.index.json").is_file():
                with reading(index):
                    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        return []

    def _absent(self) -> list[str]:
        return [name for name in self._names if not (self._folder / name).is_file()]

    def files(self) -> list[Path]:
        if self._repo and self._absent():
            hub.fetch_files(self._repo, self._folder, self._names)
        if absent := self._absent():
            raise ConfigError(f"{self._config.name_or_path} lacks its file {absent[0]}. Download or copy it again.")
        return [self._folder / name for name in self._names]

    @functools.cached_property
    def _places(self) -> dict[str, tuple[Path, str]] | None:
        """Each tensor's file and key; None where only transformers knows how to rearrange what is stored."""
        stored: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for path in self.files():
            with reading(path):
                if path.suffix == ".safetensors":
                    with safe_open(path, "pt", backend="pread") as file:
                        stored |= {key: (path, tuple(file.get_slice(key).get_shape())) for key in file.offset_keys()}
                else:
                    stored |= {key: (path, tuple(value.shape)) for key, value in _unpickle(path, "meta").items()}
        places = {}
        for name, shape in self._layout.shapes.items():
            key = next((key for key in self._spellings(name) if key in stored), None)
            if key is not None and stored[key][1] == shape:
                places[name] = stored[key][0], key
            elif self._layout.renamed_on_load:
                return None
            else:
                raise self._mismatch(name, "is missing" if key is None else f"is {stored[key][1]}, not {shape}")
        return places

    def _spellings(self, name: str) -> Iterator[str]:
        for alias in self._layout.aliases[name]:
            bare = alias.removeprefix(f"{self._layout.prefix}.")
            yield from (alias, bare, f"language_model.{alias}", f"model.language_model.{bare}")

    def _mismatch(self, name: str, problem: str) -> ConfigError:
        return ConfigError(
            f"The weights of {self._config.name_or_path} do not fit its config.json: {name} {problem}. "
            "Use the config that was saved with them."
        )

    def reader(self, blocks: bool) -> Callable[[str], Tensor]:
        """A function from a tensor's name to its stored value."""
        places = self._places
        if places is None:
            return self._rearranged().__getitem__
        unpickled = functools.lru_cache(maxsize=1)(_unpickle)

        def read(name: str) -> Tensor:
            path, key = places[name]
            with reading(path):
                if path.suffix != ".safetensors":
                    return unpickled(path, "cpu")[key].clone()
                with safe_open(path, "pt", backend="pread") as file:
                    return file.get_tensor(key)

        return read

    def _rearranged(self) -> dict[str, Tensor]:
        with reading(self._config.name_or_path):
            model, info = transformers.AutoModelForCausalLM.from_pretrained(
                self._folder,
                config=self._config,
                dtype="auto",
                trust_remote_code=self._trust_remote_code,
                attn_implementation="eager",
                experts_implementation=None,
                output_loading_info=True,
            )
        if info["missing_keys"]:
            raise self._mismatch(min(info["missing_keys"]), "is missing")
        return model.state_dict()
