"""A model's config as GGUF metadata, and back. Both directions follow the table of architectures."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lowprec.errors import ConfigError
from lowprec.gguf.architectures import ARCHITECTURES, SUPPORTED, Architecture, Values

# Tensors that divide each rotary frequency: at any length, or up to and beyond the original context.
ROPE_TENSORS = FREQS, SHORT, LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_ORIGINAL = "original_max_position_embeddings"
_SCALING_KEYS = {"factor": "rope.scaling.factor", _ORIGINAL: "rope.scaling.original_context_length"}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale_all_dim": None}


def _refuse(config: Any, what: str) -> ConfigError:
    return ConfigError(
        f"{config.name_or_path} has {what}, which llama.cpp's {config.model_type} cannot compute, so it cannot be "
        "written as GGUF. It still works with finetune, generate and evaluate."
    )


def architecture_of(config: Any) -> Architecture:
    if config.model_type not in ARCHITECTURES or not type(config).__module__.startswith("transformers."):
        raise ConfigError(
            f"{config.name_or_path} ({config.model_type}) cannot be written as GGUF. Supported, with transformers' "
            f"own code: {SUPPORTED}."
        )
    return ARCHITECTURES[config.model_type]


def _completed(values: Values) -> Values:
    """`values` with those that are unset filled in as both transformers and llama.cpp do."""
    if "n_inner" in values:
        return values | {"n_inner": values["n_inner"] or 4 * values["n_embd"]}
    heads = values["num_attention_heads"]
    implied = {"num_key_value_heads": heads, "head_dim": values["hidden_size"] // heads}
    return values | {key: values[key] or value for key, value in implied.items()}


def describe_config(config: Any) -> tuple[Values, dict[str, Tensor]]:
    """The metadata and rotary tensors for `config`. Refuses one that llama.cpp would compute differently."""
    arch = architecture_of(config)
    values = _completed({attribute: getattr(config, attribute, None) for attribute in arch.keys})
    required = {key: value for key, value in arch.defaults.items() if not values[key]} | arch.fixed(values)
    for attribute, value in required.items():
        actual = getattr(config, attribute)
        if (actual or None) != (value or None):
            raise _refuse(
                config, "its own pattern of layer_types" if isinstance(actual, list) else f"{attribute}={actual}"
            )
    keys: Values = {"vocab_size": config.vocab_size}
    for attribute, key in arch.keys.items():
        if values[attribute] is not None:
            keys[key] = float(values[attribute]) if key.endswith(("epsilon", "capping")) else values[attribute]
    tensors: dict[str, Tensor] = {}
    if arch.rope_types:
        rope_keys, tensors = _describe_rope(arch, config, values["head_dim"])
        keys |= {"attention.value_length": values["head_dim"], **rope_keys}
    if arch.name == "phi3":  # llama.cpp's own files always have both
        keys = {"attention.sliding_window": 0, _SCALING_KEYS[_ORIGINAL]: keys["context_length"]} | keys
    return {"general.architecture": arch.name} | {f"{arch.name}.{key}": value for key, value in keys.items()}, tensors


def layer_windows(config: Any) -> list[int]:
    """How many positions each layer attends to, where 0 means all."""
    window = ("sliding_window" in architecture_of(config).keys and config.sliding_window) or 0
    kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
    return [0 if kind == "full_attention" else window for kind in kinds]


def _describe_rope(arch: Architecture, config: Any, head_dim: int) -> tuple[Values, dict[str, Tensor]]:
    rope, keys = config.rope_parameters, {}
    if "full_attention" in rope:
        local, rope = rope["sliding_attention"], rope["full_attention"]
        if local["rope_type"] != "default":
            raise _refuse(config, "rope scaling in its sliding layers")
        keys["rope.freq_base_swa"] = float(local["rope_theta"])
    kind, dim = rope["rope_type"], int(head_dim * rope.get("partial_rotary_factor", 1.0))
    if kind not in arch.rope_types:
        raise _refuse(config, f"{kind} rope scaling")
    if dim != head_dim and arch.name != "phi3":
        raise _refuse(config, "a partial_rotary_factor")
    keys |= {"rope.dimension_count": dim, "rope.freq_base": float(rope["rope_theta"])}
    if kind == "default":
        return keys, {}
    if kind == "linear":
        return keys | {"rope.scaling.type": kind, _SCALING_KEYS["factor"]: float(rope["factor"])}, {}
    keys[_SCALING_KEYS[_ORIGINAL]] = rope[_ORIGINAL]
    if kind == "yarn":
        if odd := [key for key, value in _YARN_DEFAULTS.items() if rope.get(key) not in (None, value)]:
            raise _refuse(config, f"yarn rope scaling with its own {odd[0]}")
        factor = rope["factor"] or config.max_position_embeddings / rope[_ORIGINAL]
        return keys | {"rope.scaling.type": kind, _SCALING_KEYS["factor"]: float(factor)}, {}
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS[kind](config)
    if kind == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, dim, 2, dtype=torch.float64) / dim)
        return keys, {FREQS: (plain / frequencies).float()}
    factors = {SHORT: torch.tensor(rope["short_factor"]).float(), LONG: torch.tensor(rope["long_factor"]).float()}
    return keys | {"rope.scaling.attn_factor": float(attention_factor)}, factors


def read_config(
    name: str, metadata: Values, shapes: Mapping[str, tuple[int, ...]], rope_tensors: Mapping[str, Tensor]
) -> Any:
    """The transformers config that a file's metadata and tensor shapes describe."""
    family = metadata["general.architecture"]
    keys = {key.removeprefix(f"{family}."): value for key, value in metadata.items() if key.startswith(f"{family}.")}
    kinds = [kind for kind, arch in ARCHITECTURES.items() if arch.name == family]
    if not kinds or keys.get("expert_count"):
        what = f"{family} with experts" if kinds else family
        raise ConfigError(f"{name} has the architecture {what!r}. GGUF files can be read for {SUPPORTED}.")
    kind = kinds[-1] if keys.get("attention.sliding_window") else kinds[0]  # a Llama with a window is a Mistral
    arch = ARCHITECTURES[kind]
    if not 0 < keys["block_count"] <= len(shapes):
        raise ValueError(f"it claims {keys['block_count']} layers")
    values = {attribute: keys.get(key) or arch.defaults.get(attribute) for attribute, key in arch.keys.items()}
    values = _completed(values)
    if any(value is not None and not 0 < value < 2**26 for value in values.values()):
        raise ValueError("a size in its metadata is impossible")
    values |= arch.fixed(values)
    values |= {"vocab_size": shapes["token_embd.weight"][0], "tie_word_embeddings": "output.weight" not in shapes}
    if kind == "llama":
        values |= {"attention_bias": "blk.0.attn_q.bias" in shapes, "mlp_bias": "blk.0.ffn_up.bias" in shapes}
    if arch.rope_types:
        values["rope_parameters"] = rope = _read_rope(keys, rope_tensors, values)
        if kind == "phi3":
            values[_ORIGINAL] = rope.get(_ORIGINAL, values["max_position_embeddings"])
        if kind == "gemma3_text":
            local = {"rope_type": "default", "rope_theta": _rope_base(keys, "rope.freq_base_swa")}
            values["rope_parameters"] = {"full_attention": rope, "sliding_attention": local}
    config = AutoConfig.for_model(kind, bos_token_id=None, eos_token_id=None, pad_token_id=None, **values)
    config.name_or_path = name
    return config


def _rope_base(keys: Values, key: str) -> float:
    if not 0 < (base := keys.get(key, 10000.0)) < math.inf:
        raise ValueError("its rope base is impossible")
    return base


def _read_rope(keys: Values, tensors: Mapping[str, Tensor], values: Values) -> Values:
    context, head_dim = values["max_position_embeddings"], values["head_dim"]
    rope = {"rope_type": "default", "rope_theta": _rope_base(keys, "rope.freq_base")}
    if (dim := keys.get("rope.dimension_count", head_dim)) != head_dim:
        if dim not in range(2, head_dim, 2):
            raise ValueError(f"it rotates {dim} of a head's {head_dim} values")
        rope["partial_rotary_factor"] = dim / head_dim
    original = keys.get(_SCALING_KEYS[_ORIGINAL]) or context
    if tensors:
        # Llama 3's scaling is stored only as its effect, which is longrope with the same factors at every length.
        short, long = (tensors[FREQS],) * 2 if FREQS in tensors else (tensors[SHORT], tensors[LONG])
        original = context if FREQS in tensors else original
        return rope | {
            "rope_type": "longrope",
            "short_factor": short.tolist(),
            "long_factor": long.tolist(),
            "factor": context / original,
            "attention_factor": keys.get("rope.scaling.attn_factor", 1.0),
            _ORIGINAL: original,
        }
    kind, factor = (
        keys.get("rope.scaling.type", "linear"),
        keys.get(_SCALING_KEYS["factor"], keys.get("rope.scale_linear")),
    )
    if kind == "none" or factor in (None, 0, 1):
        return rope
    return rope | {"rope_type": kind, "factor": factor} | ({_ORIGINAL: original} if kind == "yarn" else {})
