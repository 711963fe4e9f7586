"""An encoder's sizes in the keys that llama.cpp reads."""

from collections.abc import Collection

from gguf import PoolingType

from lowprec.architectures.base import Values
from lowprec.architectures.encoders import encoder_family
from lowprec.architectures.encoders.base import EncoderSpec

POOLING_TYPES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_OURS = "lowprec-"  # begins the name of an architecture that llama.cpp does not have, so that it refuses the file


def describe_encoder(spec: EncoderSpec, pooling: str, tensors: Collection[str]) -> Values:
    keys: Values = {
        "context_length": spec.max_tokens,
        "embedding_length": spec.width,
        "feed_forward_length": spec.inner,
        "block_count": spec.layers,
        "attention.head_count": spec.heads,
        "attention.layer_norm_epsilon": float(spec.eps),
        "attention.causal": False,
        "pooling_type": int(POOLING_TYPES.get(pooling, PoolingType.NONE)),
    }
    name = encoder_family(spec.family).gguf_architecture
    if spec.rope_bases:
        pattern = _describe_pattern(spec)
        keys |= pattern or {}
        if pattern is None or any(tensor.endswith(".bias") for tensor in tensors):  # llama.cpp's ModernBERT has none
            name = None
    name = name or _OURS + spec.family
    prefixed = {f"{name}.{key}": value for key, value in keys.items()}
    return {"general.architecture": name, **prefixed, "tokenizer.ggml.token_type_count": max(1, spec.token_types)}


def llama_cpp_computes(metadata: Values) -> bool:
    return not metadata["general.architecture"].startswith(_OURS)


def _describe_pattern(spec: EncoderSpec) -> Values | None:
    """llama.cpp has one global layer, then alike local ones, over and over. None for any other order."""
    layers = list(zip(spec.windows, spec.rope_bases, strict=True))
    whole, local = (None, spec.rope_bases[0]), next((layer for layer in layers if layer[0] is not None), None)
    period = next((index for index in range(1, spec.layers) if layers[index] == whole), spec.layers)
    if layers != [local if index % period else whole for index in range(spec.layers)]:
        return None
    keys: Values = {"rope.freq_base": whole[1]}
    if local:
        keys |= {"attention.sliding_window": 2 * (local[0] or 0), "rope.freq_base_swa": local[1]}
        keys["attention.sliding_window_pattern"] = period
    return keys
