"""Our attention and rotary kernels behind transformers' attention modules, whose own code still runs around them."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from lowprec.kernels import gpu
from lowprec.kernels.attention import Visibility, masked_attention, tree_mask
from lowprec.kernels.dispatch import has_kernels
from lowprec.nn import fused
from lowprec.nn.joint import offering
from lowprec.patching.kinds import Forward, joint_outputs
from lowprec.patching.patch import Patch, names_used, stock_forward, with_names
from lowprec.patching.probe import same, sample

NAME = "lowprec"
_ROTARY = "apply_rotary_pos_emb"
_QKV = ("q_proj", "k_proj", "v_proj")
_TREE: contextvars.ContextVar[Tensor | None] = contextvars.ContextVar("tree", default=None)


@contextlib.contextmanager
def as_tree(depths: Tensor | None) -> Iterator[None]:
    """Within this, a model's row is trees of tokens in depth-first order, and it begins with their longest path."""
    previous = _TREE.set(depths)
    try:
        yield
    finally:
        _TREE.reset(previous)


@functools.lru_cache(maxsize=4)
def _unmasked(batch: int, queries: int, keys: int, causal: bool) -> Visibility:
    with torch.inference_mode(False):  # the cached tensors may later be saved for a backward pass
        end = torch.arange(1, queries + 1).clamp(max=keys) if causal else torch.full((queries,), keys)
        return Visibility.from_intervals(torch.zeros(batch, queries, dtype=torch.int64), end.expand(batch, -1), keys)


def _visibility(mask: Any, batch: int, queries: int, keys: int, causal: bool) -> Visibility | None:
    """transformers' own mask says what each query sees, so windows, padding and packing need no code here."""
    if mask is None:
        return _unmasked(batch, queries, keys, causal)
    if mask.dtype != torch.bool or mask.shape[1:] != (1, queries, keys):
        return None
    if not hasattr(mask, "visibility"):
        return Visibility.from_mask(mask[:, 0].expand(batch, -1, -1))
    return mask.visibility


def _mask(*args: Any, **kwargs: Any) -> Tensor | None:
    """The boolean mask of SDPA, with its intervals worked out once for all layers."""
    if torch.compiler.is_compiling():
        return sdpa_mask(*args, **kwargs)
    if (depths := _TREE.get()) is not None:
        return _tree_mask(depths, *args, **kwargs)
    mask = sdpa_mask(*args, **kwargs)
    if mask is not None:
        mask.visibility = Visibility.from_mask(mask[:, 0])
    return mask


def _tree_mask(depths: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The model's own mask for the longest path says what a token sees at each depth, whatever its kind of window."""
    longest = int(depths.max()) + 1
    row_mask = sdpa_mask(*args, **kwargs | {"q_length": longest, "kv_length": longest, "allow_is_causal_skip": False})
    mask: Any = tree_mask(row_mask[0, 0], depths)[None, None]
    row = Visibility.from_mask(row_mask[:, 0].tril())
    mask.visibility = row and row.along(depths)
    return mask


@torch.compiler.disable
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    batch, _, queries, width = query.shape
    keys, cap, scale = key.shape[2], float(softcap or 0), width**-0.5 if scaling is None else float(scaling)
    if queries == 1 and hasattr(attention_mask, "newest") and gpu.serves(query):
        from lowprec.kernels.gpu.attention import newest_attention

        positions, window = attention_mask.newest  # type: ignore[union-attr]
        return newest_attention(query[:, :, 0], key, value, positions, window, scale, cap)[:, None], None
    causal = queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    # One causal row takes our route even unmasked: with grouped heads, SDPA would hold every score on an older card.
    one_row = batch == 1 and queries == keys and (causal or attention_mask is not None)
    torch_suffices = not (query.is_cpu or cap or one_row)
    if torch_suffices or kwargs.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, is_causal, **kwargs)
    query, key = query.to(value.dtype), key.to(value.dtype)  # autocast leaves them wider
    visible = _visibility(attention_mask, batch, queries, keys, causal)
    if visible is None or (visible.depths is not None and not fused.has_attention_kernel(key, value, dropout)):
        return masked_attention(query, key, value, attention_mask, scale, cap, dropout).transpose(
            1, 2
        ).contiguous(), None
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    return fused.attention(query, key, value, visible, scale, cap, dropout).unflatten(
        0, (batch, queries)
    ).contiguous(), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)


def use_our_attention(model: Any) -> bool:
    """Switch a transformers model over, if its attention is SDPA's with at most a soft cap added."""
    current = model.config._attn_implementation
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    if (current == "sdpa" or (current == "eager" and capped)) and model._can_set_attn_implementation():
        model.set_attn_implementation(NAME)
    return model.config._attn_implementation == NAME


def has_rotary(module: nn.Module) -> bool:
    return _ROTARY in names_used(type(module))


def _is_plain_rotation(query: Any, key: Any, cos: Any, sin: Any) -> bool:
    if not all(isinstance(each, Tensor) for each in (query, key, cos, sin)):
        return False
    whole_heads = query.ndim == 4 and cos.shape[1:] == query.shape[2:] == key.shape[2:]
    return whole_heads and has_kernels(query) and query.dtype == key.dtype == cos.dtype and not cos.requires_grad


@functools.cache
def _with_fused_rotary(kind: Any) -> Forward | None:
    """A copy of the class's `forward` that finds our rotary under the stock one's name; None if the two differ."""
    forward = stock_forward(kind)
    stock = forward.__globals__[_ROTARY]

    def rotary(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) == 4 and _is_plain_rotation(*args):
            query, key, cos, sin = args
            return fused.rotary(query, cos, sin), fused.rotary(key, cos, sin)
        return stock(*args, **kwargs)

    query, (cos, sin) = sample(1, 2, 7, 8), sample(2, 1, 7, 8).sin()
    try:
        expected = stock(query, query[:, :1], cos, sin)
    except (TypeError, RuntimeError, AttributeError, IndexError, ValueError):  # another signature or layout
        return None
    if not all(map(same, expected, (fused.rotary(x, cos, sin) for x in (query, query[:, :1])))):
        return None
    return with_names(forward, {_ROTARY: rotary})


def _rotary_attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # The copy lacks the class's decorators, which accept the cache under this older name.
    fused_forward = None if "past_key_values" in kwargs else _with_fused_rotary(type(module))  # type: ignore[arg-type]
    x = args[0] if args else kwargs.get("hidden_states")
    layers = [layer for name in _QKV if (layer := module._modules.get(name)) is not None]
    with contextlib.ExitStack() as stack:
        if len(layers) == len(_QKV) and isinstance(x, Tensor) and (outputs := joint_outputs(layers, x)):
            stack.enter_context(offering(layers, x, outputs))
        return (fused_forward or type(module).forward)(module, *args, **kwargs)


def rotary_forward(module: nn.Module) -> Forward | None:
    return Patch(_rotary_attention, module) if _with_fused_rotary(type(module)) else None  # type: ignore[arg-type]
