"""A family of models: what its config means, and how a GGUF file holds it. The defaults are those of Llama."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lowprec.architectures.rotary import SCALINGS, Rotary, stretched_context
from lowprec.architectures.spec import Attention, FeedForward, FeedForwardPart, Layer, Mixer, ModelSpec

Values = dict[str, Any]  # a config as plain data, under transformers' names; or metadata, under GGUF's
Shapes = Mapping[str, tuple[int, ...]]

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
WINDOW_KEY = {"sliding_window": "attention.sliding_window"}
QK_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}


def expert_tensors(module: str) -> dict[str, str]:
    """The two stacks of matrices that a layer's experts are."""
    return {f"{module}.gate_up_proj": "ffn_gate_up_exps.weight", f"{module}.down_proj": "ffn_down_exps.weight"}


class Inexpressible(Exception):
    """A setting that a ModelSpec, or a GGUF file, has no way to state. The message names it."""


class Architecture:
    """A subclass sets the three names, and overrides what differs."""

    title: str  # for people
    model_type: str  # transformers'
    gguf_name: str  # llama.cpp's

    # Config value -> metadata key, after "<gguf_name>."
    keys: Mapping[str, str] = {
        "max_position_embeddings": "context_length",
        "hidden_size": "embedding_length",
        "num_hidden_layers": "block_count",
        "intermediate_size": "feed_forward_length",
        "num_attention_heads": "attention.head_count",
        "num_key_value_heads": "attention.head_count_kv",
        "head_dim": "attention.key_length",
        "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    }
    defaults: Mapping[str, Any] = {}  # llama.cpp's, for config values that a file may leave out

    # transformers' module -> GGUF's: outside the layers, and within each of those under `layers_path`.
    modules: Mapping[str, str] = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
    layers_path = "model.layers"
    layer_modules: Mapping[str, str] = {
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    }
    layer_tensors: Mapping[str, str] = {}  # those that are no module's weight or bias
    # A ModelSpec's name -> the file's, where llama.cpp gives this family another.
    renamed: Mapping[str, str] = {}
    eps_key = "rms_norm_eps"

    rope_types: tuple[str, ...] = ("default", "linear", "yarn")  # those that llama.cpp has for this family
    partial_rotary = False  # whether the model can turn only part of each head
    interleaves_rope = False  # llama.cpp turns neighbouring rows of Q and K, where transformers pairs a head's halves
    norm_offset = 0.0  # what the model adds to each norm's stored weight
    ignores_window = False  # llama.cpp attends past `sliding_window`

    # What the model computes.

    def completed(self, values: Values) -> Values:
        """`values`, with those that are unset filled in as both transformers and llama.cpp do."""
        heads = values["num_attention_heads"]
        implied = {"num_key_value_heads": heads, "head_dim": values["hidden_size"] // heads}
        return values | {key: values.get(key) or value for key, value in implied.items()}

    def spec(self, values: Values) -> ModelSpec:
        """From `completed` values. Raises Inexpressible."""
        layers = tuple(
            Layer(self.mixer(values, index), self.feed_forward(values, index))
            for index in range(values["num_hidden_layers"])
        )
        context = stretched_context(values.get("rope_parameters") or {}, values["max_position_embeddings"])
        return ModelSpec(values["hidden_size"], context, values[self.eps_key], layers)

    def mixer(self, values: Values, index: int) -> Mixer:
        return self.attention(values, index)

    def attention(self, values: Values, index: int) -> Attention:
        heads, key_heads, width = values["num_attention_heads"], values["num_key_value_heads"], values["head_dim"]
        rotary, window = self.rotary(values, index), self.window(values, index)
        return Attention(heads, key_heads, width, width**-0.5, rotary, window=window)

    def window(self, values: Values, index: int) -> int:
        return 0

    def rotary(self, values: Values, index: int) -> Rotary | None:
        return self.rotary_from(values["rope_parameters"], values)

    def rotary_from(self, rope: Values, values: Values) -> Rotary:
        share = 1.0 if rope["rope_type"] == "proportional" else rope.get("partial_rotary_factor", 1.0)
        rotary_dim = int(values["head_dim"] * share)
        if rope["rope_type"] not in SCALINGS:
            raise Inexpressible(f"{rope['rope_type']} rope scaling")
        if rotary_dim != values["head_dim"] and not self.partial_rotary:
            raise Inexpressible("a partial_rotary_factor")
        return SCALINGS[rope["rope_type"]](rope, rotary_dim, values["max_position_embeddings"])

    def feed_forward(self, values: Values, index: int) -> FeedForwardPart:
        return FeedForward(values["intermediate_size"], activation(values, "hidden_act"))

    # How a GGUF file states it.

    def fixed(self, values: Values) -> Values:
        """Config values that a file cannot state, because llama.cpp fixes them or derives them from the others."""
        return {"hidden_act": "silu"}

    def stated(self, values: Values) -> Values:
        """`values` as `keys` and the rope's keys state them, where a model has more than one kind of layer."""
        return values

    def more_keys(self, values: Values) -> Values:
        """Metadata to write beside `keys`. Those, and the rope's, win over it."""
        return {}

    def claims(self, keys: Values) -> bool:
        """Whether a file of this `gguf_name` with these keys is of this family."""
        return bool(keys.get("expert_count")) == ("expert_count" in self.keys.values())

    def values_from(self, keys: Values) -> Values:
        """The sizes in a file's keys, under the config's names."""
        return {name: _for_all_layers(keys.get(key)) or self.defaults.get(name) for name, key in self.keys.items()}

    def more_values(self, values: Values, keys: Values, shapes: Shapes) -> Values:
        """Config values to read from a file, beside or in place of the `values` that `keys` and `fixed` gave."""
        return {}

    # How a GGUF file holds its tensors.

    def tensor_name(self, name: str) -> str:
        """GGUF's name for a key of `state_dict()`."""
        known, prefix, own = self.modules, "", name
        if inside := re.fullmatch(rf"{re.escape(self.layers_path)}\.(\d+)\.(.+)", name):
            known, prefix, own = self.layer_modules, f"blk.{inside[1]}.", inside[2]
            if own in self.layer_tensors:
                return prefix + self.layer_tensors[own]
        module, _, kind = own.rpartition(".")
        if module not in known:
            raise Inexpressible(f"the tensor {name}")
        return f"{prefix}{known[module]}.{kind}"

    def name_in_file(self, key: str) -> str:
        return ".".join(self.renamed.get(part, part) for part in key.split("."))

    def is_spare(self, key: str, values: Values) -> bool:
        """Whether a file may hold this tensor though the model has no use for it."""
        return False

    def as_used(self, key: str, tensor: Tensor, *, back: bool = False) -> Tensor:
        """The values of GGUF tensor `key` as they enter the computation, or `back` as transformers stores them."""
        if self.norm_offset and key.endswith("norm.weight"):
            return tensor.float() + (-self.norm_offset if back else self.norm_offset)
        return tensor

    def columns_moved(self, key: str, values: Values) -> int:
        """If `in_file_order` moves the columns of `key`, how many stay together; else 0. A block must not be split."""
        return 0

    def in_file_order(self, key: str, rows: Tensor, values: Values, *, back: bool = False) -> Tensor:
        """The rows of GGUF tensor `key` in the file's order, or `back` in transformers'. They may be bytes."""
        if not self.interleaves_rope or not re.search(r"\.attn_[qk]\.", key):
            return rows
        heads = values["num_attention_heads" if ".attn_q." in key else "num_key_value_heads"]
        order = torch.arange(len(rows), device=rows.device).view((heads, -1, 2) if back else (heads, 2, -1))
        return rows[order.transpose(1, 2).flatten()]


def _for_all_layers(value: Any) -> Any:
    """Any size may be listed for each layer, with 0 where a layer has no such part."""
    if isinstance(value, list) and len(sizes := set(value) - {0}) == 1:
        return sizes.pop()
    return value


def activation(values: Values, key: str) -> str:
    if values[key] not in _ACTIVATIONS:
        raise Inexpressible(f"{key}={values[key]}")
    return _ACTIVATIONS[values[key]]


def window_by_type(values: Values, index: int) -> int:
    """For families whose `layer_types` say which layers slide."""
    kind = values["layer_types"][index]
    if kind not in ("full_attention", "sliding_attention"):
        raise Inexpressible(f"a layer of type {kind}")
    return values["sliding_window"] or 0 if kind == "sliding_attention" else 0


def full_attention_only(values: Values) -> Values:
    return {"layer_types": ["full_attention"] * values["num_hidden_layers"]}


def biases_present(shapes: Shapes) -> Values:
    return {"attention_bias": "blk.0.attn_q.bias" in shapes, "mlp_bias": "blk.0.ffn_up.bias" in shapes}
