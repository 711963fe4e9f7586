"""The settings of PEFT's adapter_config.json that lowprec knows. Any other that is on could change what it means."""

import re
from pathlib import Path
from typing import Any

from lowprec.errors import ConfigError

_FOLLOWED = {
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "revision"),
    *("peft_type", "base_model_name_or_path", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora"),
    *("use_dora", "modules_to_save", "trainable_token_indices", "ensure_weight_tying", "init_lora_weights"),
}
_SHOWN_BY_THE_TENSORS = {"layers_pattern", "fan_in_fan_out", "bias"}
_WITHOUT_EFFECT = {  # they describe the training, or refine a setting that must itself be allowed
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "loftq_config", "corda_config", "astra_config"),
    "lora_ga_config",
}
# The others, such as PiSSA, subtract their starting update from the base, which is then no longer the stored one.
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def check_settings(config: dict[str, Any], folder: Path) -> None:
    known = _FOLLOWED | _SHOWN_BY_THE_TENSORS | _WITHOUT_EFFECT
    refused = ["peft_type"] if config["peft_type"] != "LORA" else []
    if str(config.get("init_lora_weights", True)).lower() not in _STARTS_THAT_KEEP_THE_BASE:
        refused.append("init_lora_weights")
    refused += [key for key, value in config.items() if value and key not in known]
    if refused:
        setting = f"{refused[0]}={config[refused[0]]}"
        raise ConfigError(f"The adapter in {folder} uses {setting:.200}. Merge it with PEFT, and use the result.")


def is_named(name: str, targets: str | list[str]) -> bool:
    """PEFT takes a pattern for the whole name, or a list of its last parts."""
    if isinstance(targets, str):
        return targets == "all-linear" or bool(re.fullmatch(targets, name))
    return any(f".{name}".endswith(f".{target}") for target in targets)


def is_target(config: dict[str, Any], module: str) -> bool:
    """Whether PEFT would adapt `module`. It passes over the tensors of any other."""
    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if is_named(module, config.get("exclude_modules") or []) or (targets and not is_named(module, targets)):
        return False
    number = re.search(r"\.(\d+)\.", module)
    return layers in (None, []) or not number or int(number[1]) in (layers if isinstance(layers, list) else [layers])
