"""A model's config as GGUF metadata, and back. Both directions follow the table of architectures."""

import math
from collections.abc import Mapping

from torch import Tensor

from lowprec.architectures import ARCHITECTURES, SUPPORTED
from lowprec.architectures.base import Architecture, Inexpressible, Shapes, Values
from lowprec.errors import ConfigError
from lowprec.gguf.rope import describe_rope, read_rope

_REAL_NUMBERS = ("epsilon", "capping", "scale")  # the endings of keys that llama.cpp refuses as integers
_LARGEST_SIZE = 2**26


def describe_model(family: Architecture, values: Values) -> tuple[Values, dict[str, Tensor]]:
    """The metadata and rotary tensors for a config. Raises Inexpressible if llama.cpp would compute another model."""
    _check_fixed(family, values)
    family.spec(values)
    keys = family.more_keys(values) | {"vocab_size": values["vocab_size"]}
    values = family.stated(values)
    for name, key in family.keys.items():
        if (value := values.get(name)) is not None:
            keys[key] = float(value) if key.endswith(_REAL_NUMBERS) else value
    tensors: dict[str, Tensor] = {}
    if family.rope_types:
        rope_keys, tensors = describe_rope(family, values)
        keys |= {"attention.value_length": values["head_dim"], **rope_keys}
    prefixed = {f"{family.gguf_name}.{key}": value for key, value in keys.items()}
    return {"general.architecture": family.gguf_name} | prefixed, tensors


def _check_fixed(family: Architecture, values: Values) -> None:
    # A value that is unset is left out of the file, where llama.cpp's default then holds.
    unstated = {name: default for name, default in family.defaults.items() if not values[name]}
    for name, required in (unstated | family.fixed(values)).items():
        actual = values.get(name)
        if (actual or None) != (required or None):
            raise Inexpressible(f"its own pattern of {name}" if isinstance(actual, list) else f"{name}={actual}")


def read_model(
    name: str, metadata: Values, shapes: Shapes, rope_tensors: Mapping[str, Tensor]
) -> tuple[Architecture, Values]:
    """The family and the config that a file describes. Impossible metadata raises ValueError."""
    stated = metadata["general.architecture"]
    keys = {key.removeprefix(f"{stated}."): value for key, value in metadata.items() if key.startswith(f"{stated}.")}
    namesakes = [family for family in ARCHITECTURES.values() if family.gguf_name == stated]
    family = next((family for family in namesakes if family.claims(keys)), None)
    if family is None:
        what = f"{stated} with experts" if namesakes and keys.get("expert_count") else stated
        raise ConfigError(f"{name} has the architecture {what!r}. GGUF files can be read for {SUPPORTED}.")
    _check_possible(keys, len(shapes))
    values = family.completed(family.values_from(keys))
    if any(type(value) in (int, float) and not 0 < value < _LARGEST_SIZE for value in values.values()):
        raise ValueError("a size in its metadata is impossible")
    values |= family.fixed(values)
    values |= {"vocab_size": shapes["token_embd.weight"][0], "tie_word_embeddings": "output.weight" not in shapes}
    if family.rope_types:
        values["rope_parameters"] = read_rope(family, keys, rope_tensors, values)
    return family, values | family.more_values(values, keys, shapes)


def _check_possible(keys: Values, tensor_count: int) -> None:
    if not 0 < keys["block_count"] <= tensor_count:
        raise ValueError(f"it claims {keys['block_count']} layers")
    if not all(0 < base < math.inf for key, base in keys.items() if key.startswith("rope.freq_base")):
        raise ValueError("its rope base is impossible")
