"""A Hugging Face model folder, here or on the hub: its config and tokenizer."""

import json
import re
from pathlib import Path
from typing import Any

import transformers

from lowprec.architectures.encoders import ENCODERS
from lowprec.errors import ConfigError
from lowprec.models.reading import NEEDS_TRUST, reading
from lowprec.models.wrapper import wrapper_class

QUANTIZED_ELSEWHERE = "was quantized by another tool. Use its 16-bit original, or a GGUF file."
_LAYER_COUNT = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers")
_MOST_LAYERS = 2000  # building a model takes time and memory for each, before any weight can show that it is wrong


def read_config(folder: Path, name: str, trust_remote_code: bool) -> Any:
    """The config of the causal language model or the encoder in `folder`."""
    path = folder / "config.json"
    if not path.is_file():
        raise ConfigError(f"{name} holds no model: it has no config.json, adapter_config.json or model.gguf.")
    with reading(path):
        values = json.loads(path.read_bytes())
        kind, has_code = values.get("model_type"), "AutoModelForCausalLM" in values.get("auto_map", {})
        if has_code and not trust_remote_code and kind not in transformers.CONFIG_MAPPING:
            raise ConfigError(f"{name} {NEEDS_TRUST}")
        if not has_code and kind not in transformers.CONFIG_MAPPING:
            raise ConfigError(f"{name} has model_type {kind!r}, which transformers does not know. Upgrade it.")
        _check_values(values, path)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        is_causal = (has_code and trust_remote_code) or _is_causal(config)
    if not (is_causal or is_encoder_config(config)):
        what = ", ".join(config.architectures or [config.model_type])
        raise ConfigError(
            f"{name} ({what}) is not a causal language model, such as Llama, Qwen or GPT-2, nor an encoder of these "
            f"families: {', '.join(family.title for family in ENCODERS.values())}."
        )
    config.name_or_path = name
    return config


def _check_values(values: dict[str, Any], path: Path) -> None:
    """Refuse what transformers would hang on, or take and misread. Sections are checked like the whole."""
    if values.get("quantization_config") or values.get("quantization"):  # the second is MLX's
        raise ConfigError(f"{path.parent} {QUANTIZED_ELSEWHERE}")
    for key, value in values.items():
        if isinstance(value, dict):
            _check_values(value, path)
        elif _LAYER_COUNT.fullmatch(key) and isinstance(value, int | float) and value > _MOST_LAYERS:
            raise ConfigError(f"{path} has {key}: {value}, and the limit is {_MOST_LAYERS}. Correct it.")
    classes = values.get("architectures") or []
    if not isinstance(classes, list) or not all(isinstance(each, str) for each in classes):
        raise ConfigError(f"{path} has architectures: {classes!r}, which is not a list of class names. Correct it.")


def is_encoder_config(config: Any) -> bool:
    is_stock = type(config).__module__.startswith("transformers.") and not getattr(config, "auto_map", None)
    return config.model_type in ENCODERS and is_stock and not getattr(config, "is_decoder", False)


def _is_causal(config: Any) -> bool:
    known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or wrapper_class(config)
    if not known or config.is_encoder_decoder:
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
            generation = transformers.GenerationConfig.from_pretrained(folder)
        else:
            generation = transformers.GenerationConfig.from_model_config(config)
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        value = getattr(generation, key, None)
        if not all(isinstance(token, int | None) for token in (value if isinstance(value, list) else [value])):
            raise ConfigError(f"{config.name_or_path} has {key}: {value!r}, which is not a token's number. Correct it.")
    return generation
