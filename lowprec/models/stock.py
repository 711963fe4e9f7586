"""Open a model as transformers sees it: its config, tokenizer and layout, with any adapter, and no weights."""

import copy
import os
from pathlib import Path
from typing import Any

import torch

from lowprec import hub
from lowprec.adapters.peft_folder import BASE_BLOCKS, SIDECAR, Adapter, read_adapter
from lowprec.encoders import modules
from lowprec.errors import ConfigError
from lowprec.gguf.read import GgufModel
from lowprec.models.encoder_source import EncoderGguf, EncoderSource, encoder_skeleton, open_gguf
from lowprec.models.folder import is_encoder_config, read_config, read_generation_config, read_tokenizer
from lowprec.models.folder_weights import FolderWeights, SeparateHead
from lowprec.models.gguf_weights import GgufWeights, describe_gguf
from lowprec.models.locating import locate, locate_adapter
from lowprec.models.quiet import quiet
from lowprec.models.reading import reading
from lowprec.models.skeleton import Layout, build_skeleton
from lowprec.models.source import ModelSource, Source
from lowprec.models.weight_files import WeightFiles, has_weights
from lowprec.models.with_adapter import apply_adapter
from lowprec.models.wrapper import Wrapper, wrapper_class
from lowprec.notices import notice
from lowprec.paths import split_revision
from lowprec.training_info.info import TrainingInfo


def open_stock_model(name: str, adapter: str | None, trust_remote_code: bool) -> Source:
    quiet()
    path, repo = locate(name, trust_remote_code)
    adapter_path, adapter_repo = locate_adapter(os.fspath(adapter), trust_remote_code) if adapter else (path, repo)
    adapter_folder = None if _is_whole(path, repo) else _adapter_in(path)
    if adapter_folder and adapter:
        raise ConfigError(f"{name} is itself an adapter. Leave adapter= out, or set model= to the base model.")
    if adapter and not (adapter_folder := _adapter_in(adapter_path)):
        raise ConfigError(f"adapter={adapter} is no folder or hub name with an adapter_config.json. Check it.")
    if adapter_folder is None:
        if (path / "adapter_config.json").is_file():
            notice(f"{name} holds a whole model, so the adapter beside it is not used. adapter={name} would apply it.")
        return _open(name, path, repo, trust_remote_code)

    if adapter_repo:
        hub.fetch_files(adapter_repo, adapter_path, ["adapter_model.*", SIDECAR, BASE_BLOCKS, *modules.FILES])
    loaded = read_adapter(adapter_folder)
    if adapter and _is_merged_into(path, loaded):
        raise ConfigError(f"{name} has this adapter merged in already, so it would count twice. Leave adapter= out.")
    if not adapter or split_revision(loaded.base_model)[0] == name != loaded.base_model:  # the base's revision too
        try:
            path, repo = locate(loaded.base_model, trust_remote_code)
        except ConfigError as error:
            raise ConfigError(f"{error} It is the base of this adapter: pass model=BASE adapter={name}.") from error
        name = loaded.base_model
    source = apply_adapter(_open(name, path, repo, trust_remote_code).whole, loaded)
    if (adapter_folder / "tokenizer_config.json").is_file():  # it has the template that the adapter learned
        tokenizer = read_tokenizer(adapter_folder, (source.wrapper or source).config, trust_remote_code)
        with reading(adapter_folder):
            source.take_files(adapter_folder, tokenizer)
    elif (template := adapter_folder / "chat_template.jinja").is_file():
        with reading(template):
            source.tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
    source.training_info = _training_info(adapter_folder, is_local=adapter_repo is None)
    return source


def _is_whole(path: Path, repo: str | None) -> bool:
    """Whether a folder is a model's own. Some trainers copy the base's config.json into an adapter's folder."""
    if not (path / "config.json").is_file():
        return False
    if not (path / "adapter_config.json").is_file() or has_weights(file.name for file in path.iterdir()):
        return True
    return repo is not None and has_weights(hub.list_files(repo))


def _adapter_in(path: Path) -> Path | None:
    return next((folder for folder in (path, path / "adapter") if (folder / "adapter_config.json").is_file()), None)


def _is_merged_into(model: Path, adapter: Adapter) -> bool:
    """Whether `model` is what the LoRA run that wrote `adapter`, or a checkpoint on the way to it, merged."""
    inside = adapter.folder is not None and adapter.folder.resolve().is_relative_to(model.resolve())
    merged = (model / "recipe.yaml").is_file() and (model / "adapter").is_dir()
    return inside and merged and Path(adapter.base_model).resolve() != model.resolve()


def _open(name: str, path: Path, repo: str | None, trust_remote_code: bool) -> Source:
    if path.is_file():
        with reading(path):
            file = open_gguf(name, path)
        return file if isinstance(file, EncoderGguf) else _open_gguf(name, path, file)
    config = read_config(path, name, trust_remote_code)
    files = WeightFiles(name, path, repo)
    if is_encoder_config(config):
        return _open_encoder(files, config, repo)
    with reading(path / "config.json"):
        wrapper = Wrapper(config) if _is_wrapper(config, trust_remote_code) else None
    text_config = copy.deepcopy(wrapper.text_config) if wrapper else config
    try:
        layout, stored = _weights(files, text_config, wrapper, trust_remote_code)
    except SeparateHead:  # transformers too believes the weights
        text_config.tie_word_embeddings = False
        layout, stored = _weights(files, text_config, wrapper, trust_remote_code)
        notice(f"{name} stores an output layer of its own, which is used although its config ties it to the embedding.")
    tokenizer = read_tokenizer(path, config, trust_remote_code)
    generation = read_generation_config(path, config)
    source = ModelSource(name, text_config, tokenizer, generation, layout, stored, None, trust_remote_code, wrapper)
    source.training_info = _training_info(path, is_local=repo is None)
    return source


def _open_encoder(files: WeightFiles, config: Any, repo: str | None) -> EncoderSource:
    folder = files.folder
    if repo:
        hub.fetch_files(repo, folder, modules.FILES, quietly=True)
    with reading(folder):
        skeleton = encoder_skeleton(config, torch.float32)
        layout = Layout(skeleton)
        source = EncoderSource(files.name, config, None, None, layout, FolderWeights(files, skeleton, layout, None))
        source.take_files(folder, read_tokenizer(folder, config, trust_remote_code=False))
    source.training_info = _training_info(folder, is_local=repo is None)
    return source


def _training_info(folder: Path, is_local: bool) -> TrainingInfo:
    info = TrainingInfo.from_folder(folder)
    return info if is_local else info.without_paths()


def _is_wrapper(config: Any, trust_remote_code: bool) -> bool:
    runs_own_code = trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    return not runs_own_code and wrapper_class(config) is not None


def _weights(
    files: WeightFiles, config: Any, wrapper: Wrapper | None, trust_remote_code: bool
) -> tuple[Layout, FolderWeights]:
    with reading(files.folder / "config.json"):
        skeleton = build_skeleton(config, torch.float32, trust_remote_code, wrapper and wrapper.text_class)
        layout = Layout(skeleton)
        if getattr(config, "num_hidden_layers", 1) < 1:
            raise ConfigError(f"{files.name} has num_hidden_layers: {config.num_hidden_layers}. Correct its config.")
    return layout, FolderWeights(files, skeleton, layout, wrapper)


def _open_gguf(name: str, path: Path, file: GgufModel) -> ModelSource:
    with reading(path):
        config, tokenizer, generation_config = describe_gguf(name, file)
        layout = Layout(build_skeleton(config, torch.float32))
        source = ModelSource(name, config, tokenizer, generation_config, layout, GgufWeights(file, layout))
    source.training_info = TrainingInfo.from_gguf(file.metadata, name).with_run_of_file(path)
    return source
