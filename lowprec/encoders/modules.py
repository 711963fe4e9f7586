"""What a sentence-transformers folder says beside its transformer: how to tokenize, how to pool, and any head.

A classifier is the modules Transformer, Pooling, Normalize and Dense, whose outputs are the labels' logits.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from lowprec.data.texts import EncoderTokenizer
from lowprec.encoders.pooling import OLD_FLAGS, Pooling
from lowprec.errors import ConfigError
from lowprec.labels.head import LabelHead

HEAD_FILE, _HEAD_VERSION = "lowprec_classifier.json", 1
_TEXT_FILE, _PROMPTS_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
_POOLING, _NORMALIZE, _DENSE = "1_Pooling", "2_Normalize", "3_Dense"
_WEIGHTS, _CENTROIDS = f"{_DENSE}/model.safetensors", f"{_DENSE}/centroids.safetensors"
FILES = ["modules.json", _TEXT_FILE, _PROMPTS_FILE, HEAD_FILE, "*Pooling/config.json", _WEIGHTS, _CENTROIDS]
_TEXT_KEY, _HEAD_KEY = "lowprec.text", "lowprec.classifier"  # of a GGUF file
_TEXT_SETTINGS = ("max_tokens", "prompts", "default_prompt_name", "lower_case")


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _write(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_tokenizer(folder: Path, stock: Any, positions: int) -> EncoderTokenizer:
    """From transformers' tokenizer, for a model that has so many `positions`."""
    text, prompts = _read(folder / _TEXT_FILE), _read(folder / _PROMPTS_FILE)
    return EncoderTokenizer(
        stock.backend_tokenizer,
        int(min(text.get("max_seq_length") or stock.model_max_length, positions)),
        prompts.get("prompts") or {},
        prompts.get("default_prompt_name"),
        bool(text.get("do_lower_case")),
        stock,
    )


def _head_description(head: LabelHead) -> dict[str, Any]:
    return {"format_version": _HEAD_VERSION, "labels": head.labels, "multi_label": head.is_multi_label}


def _head(described: dict[str, Any], weight: np.ndarray, bias: np.ndarray, centroids: np.ndarray | None) -> LabelHead:
    if described["format_version"] > _HEAD_VERSION:
        raise ConfigError("This classifier was written by a newer lowprec. Upgrade it.")
    return LabelHead(described["labels"], weight, bias, bool(described["multi_label"]), centroids)


def read_modules(folder: Path) -> tuple[Pooling, LabelHead | None]:
    if not (described := _read(folder / HEAD_FILE)):
        return Pooling.from_folder(folder), None
    dense = load_file(folder / _WEIGHTS)
    centroids = load_file(folder / _CENTROIDS)["centroids"] if (folder / _CENTROIDS).is_file() else None
    pooling = Pooling.from_config(json.loads((folder / _POOLING / "config.json").read_bytes()), normalize=True)
    return pooling, _head(described, dense["linear.weight"], dense["linear.bias"], centroids)


def write_modules(
    folder: Path, tokenizer: EncoderTokenizer, pooling: Pooling, width: int, head: LabelHead | None
) -> None:
    """In the older spellings, which every version of sentence-transformers reads."""
    paths = {"Transformer": "", "Pooling": _POOLING}
    _write(folder / _TEXT_FILE, {"max_seq_length": tokenizer.max_tokens, "do_lower_case": tokenizer.lower_case})
    _write(folder / _PROMPTS_FILE, {"prompts": tokenizer.prompts, "default_prompt_name": tokenizer.default_prompt_name})
    flags = {f"pooling_mode_{flag}": mode == pooling.mode for flag, mode in OLD_FLAGS.items()}
    settings = {"word_embedding_dimension": width, **flags, "include_prompt": pooling.include_prompt}
    _write(folder / _POOLING / "config.json", settings)
    if pooling.normalize:
        paths["Normalize"] = _NORMALIZE
    if head:
        paths["Dense"] = _DENSE
        sizes = {"in_features": width, "out_features": len(head.labels), "bias": True}
        _write(folder / _DENSE / "config.json", sizes | {"activation_function": "torch.nn.modules.linear.Identity"})
        (folder / _WEIGHTS).write_bytes(save({"linear.weight": head.weight, "linear.bias": head.bias}))
        if head.centroids is not None:
            (folder / _CENTROIDS).write_bytes(save({"centroids": head.centroids}))
        _write(folder / HEAD_FILE, _head_description(head))
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
    ]
    _write(folder / "modules.json", modules)


def to_metadata(tokenizer: EncoderTokenizer, head: LabelHead | None) -> dict[str, Any]:
    """The same for a GGUF file. The head is in its metadata, since llama.cpp refuses a tensor that it does not know."""
    metadata: dict[str, Any] = {_TEXT_KEY: json.dumps({name: getattr(tokenizer, name) for name in _TEXT_SETTINGS})}
    if head:
        metadata[_HEAD_KEY] = json.dumps(_head_description(head))
        arrays = {"weight": head.weight, "bias": head.bias, "centroids": head.centroids}
        metadata |= {f"{_HEAD_KEY}.{name}": x.flatten().tolist() for name, x in arrays.items() if x is not None}
    return metadata


def from_metadata(metadata: dict[str, Any], backend: Any, positions: int) -> tuple[EncoderTokenizer, LabelHead | None]:
    settings = {"max_tokens": positions} | json.loads(metadata.get(_TEXT_KEY, "{}"))
    tokenizer = EncoderTokenizer(backend, **{name: settings[name] for name in _TEXT_SETTINGS if name in settings})
    if _HEAD_KEY not in metadata:
        return tokenizer, None
    described = json.loads(metadata[_HEAD_KEY])

    def rows(name: str) -> np.ndarray:
        return np.array(metadata[f"{_HEAD_KEY}.{name}"], np.float32).reshape(len(described["labels"]), -1)

    centroids = rows("centroids") if f"{_HEAD_KEY}.centroids" in metadata else None
    return tokenizer, _head(described, rows("weight"), rows("bias").flatten(), centroids)
