"""Attention in which each query sees one interval of the keys, so that hidden pairs are never computed.

Tensors are [tokens, heads, width], with the rows of a batch laid end to end. Examples that begin alike may be a
tree of tokens in depth-first order. A query's interval is then of the path from the root to it, counted from the root.
"""

import functools
import itertools
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.kernels.dispatch import library_for, op, require, require_alike, wide
from lowprec.kernels.layers import soft_cap
from lowprec.kernels.memory import empty
from lowprec.precision.kinds import evened, kind_of


@dataclass(frozen=True)
class Visibility:
    spans: Tensor  # int32 [queries, 2]: the first key that each query sees, and the end
    segments: Tensor  # int64 [n, 4]: first query, end, first key, end, of runs of queries that share no key
    depths: Tensor | None = None  # int32 [queries], if each segment is a tree
    _copies: dict[tuple[str, torch.device], Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @functools.cached_property
    def causal_lengths(self) -> list[int] | None:
        """The segments' lengths, if each query sees just the keys from its segment's start up to itself."""
        if self.depths is not None:
            return None
        lengths = self.segments[:, 1] - self.segments[:, 0]
        expected = torch.stack([self.segments[:, 0].repeat_interleave(lengths), torch.arange(len(self.spans)) + 1], 1)
        return lengths.tolist() if torch.equal(self.spans.long(), expected) else None

    @functools.cached_property
    def _boundaries(self) -> Tensor:
        return F.pad(self.segments[:, 1], (1, 0))

    def boundaries(self, device: torch.device) -> Tensor:
        """Each segment's first query, then the end."""
        return self._copied("boundaries", self._boundaries, device)

    def spans_on(self, device: torch.device) -> Tensor:
        return self._copied("spans", self.spans, device)

    def _copied(self, name: str, values: Tensor, device: torch.device) -> Tensor:
        """Once for all layers, since a copy waits for the GPU."""
        if (name, device) not in self._copies:
            with torch.inference_mode(False):  # it may later be saved for a backward pass
                self._copies[name, device] = values.to(device, torch.int32, copy=True)
        return self._copies[name, device]

    @classmethod
    def from_intervals(cls, first: Tensor, end: Tensor, keys: int) -> "Visibility":
        """From each query's interval [batch, queries] within its own row of `keys` keys."""
        origin = torch.arange(len(first))[:, None] * keys
        first, end = (first + origin).flatten(), (end + origin).flatten()
        sees = first < end
        # A segment starts at a query if nothing from there on sees a key that an earlier query reaches.
        lowest = first.where(sees, 2**62).flip(0).cummin(0).values.flip(0)
        reach = end.where(sees, 0).cummax(0).values
        cuts = ((lowest[1:] >= reach[:-1]) & sees[1:]).nonzero().flatten() + 1
        starts, stops = F.pad(cuts, (1, 0)), F.pad(cuts, (0, 1), value=len(first))
        key_ends = reach[stops - 1]
        segments = torch.stack([starts, stops, lowest[starts].minimum(key_ends), key_ends], 1)
        return cls(torch.stack([first, end], 1).int(), segments)

    def along(self, depths: Tensor) -> "Visibility":
        """For trees of tokens with those depths, each of whose paths is seen as this one causal row is."""
        rises = depths.diff(prepend=depths.new_tensor([-1]))
        require(bool(((rises <= 1) & (depths >= 0)).all()), "The depths are not those of a tree in depth-first order")
        roots = (depths == 0).nonzero().flatten()
        ends = F.pad(roots[1:], (0, 1), value=len(depths))
        spans = self.spans[depths] + roots.repeat_interleave(ends - roots)[:, None]
        return Visibility(spans.int(), torch.stack([roots, ends, roots, ends], 1), depths.int())

    @classmethod
    def from_mask(cls, mask: Tensor) -> "Visibility | None":
        """From a boolean mask [batch, queries, keys], or None if some query's keys have a gap."""
        flags = mask.view(torch.uint8)
        first = flags.argmax(-1)
        count = torch.cat([rows.sum(-1) for rows in flags.split(128, 1)], 1)  # torch widens them to int64 first
        end = (mask.shape[-1] - flags.flip(-1).argmax(-1)).where(count > 0, first)
        first, end, count = torch.stack([first, end, count]).cpu()
        return cls.from_intervals(first, end, mask.shape[-1]) if torch.equal(end - first, count) else None


def tree_mask(row_mask: Tensor, depths: Tensor) -> Tensor:
    """The boolean mask [tokens, tokens] under which each path of the trees is seen as one row is under `row_mask`."""
    mask = row_mask.new_zeros(len(depths), len(depths))
    forks = ((depths.diff() != 1).nonzero().flatten() + 1).tolist()
    path = torch.arange(0)
    for start, stop in itertools.pairwise([0, *forks, len(depths)]):
        depth = int(depths[start])
        path = torch.cat([path[:depth], torch.arange(start, stop)])
        mask[start:stop].index_copy_(1, path, row_mask[depth : len(path), : len(path)])
    return mask


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, cap: float, dropout: float = 0.0
) -> Tensor:
    """The reference, on [..., heads, tokens, width] with torch's autograd. No mask means that every key is seen."""
    dtype = query.dtype
    if query.is_cpu or cap:  # torch's 16-bit matmul is many times slower on most CPUs
        query, key, value = wide(query), wide(key), wide(value)
    group = query.shape[-3] // key.shape[-3]
    key, value = key.repeat_interleave(group, -3), value.repeat_interleave(group, -3)
    with torch.autocast(query.device.type, enabled=False):
        if not cap:
            return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale).to(dtype)
        scores = soft_cap(query @ key.mT * scale, cap)
        if mask is None or mask.dtype != torch.bool:
            weights = (scores if mask is None else scores + mask).softmax(-1)
        else:
            weights = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask
        return (F.dropout(weights, dropout) @ value).to(dtype)


def reference_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Visibility, scale: float, cap: float, dropout: float
) -> Tensor:
    """`masked_attention`, a segment at a time."""
    require(visible.depths is None, "For a tree, use masked_attention with its tree_mask")
    parts = []
    spans = visible.spans_on(query.device)
    for start, stop, first, end in visible.segments.tolist():
        index = torch.arange(first, end, device=query.device)
        mask = (index >= spans[start:stop, :1]) & (index < spans[start:stop, 1:])
        heads_first = [x.transpose(0, 1)[None] for x in (query[start:stop], key[first:end], value[first:end])]
        parts.append(masked_attention(heads_first[0], heads_first[1], heads_first[2], mask, scale, cap, dropout))
    return torch.cat(parts, 2)[0].transpose(0, 1)


def _flash_serves(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    if not kind_of(query.device).flash_attention:
        return False
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
    fits = torch.backends.cuda.can_use_flash_attention(
        torch.backends.cuda.SDPAParams(q, k, v, None, dropout, True, True)
    )
    return fits and query.shape[-1] % 8 == 0  # SDPA pads other widths before it calls the kernel


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Visibility, scale: float, dropout: float
) -> Tensor:
    """torch's kernels with no mask or padding, given `visible.causal_lengths`.

    All examples take one call where the GPU has FlashAttention, and a call each elsewhere.
    """
    lengths = visible.causal_lengths or []
    require(sum(lengths) == len(query) == len(key), "The examples must be causal, and cover every query and key")
    if _flash_serves(query, key, value, dropout):
        # The public varlen_attn wraps this op, but its arguments change from one torch version to the next.
        starts, longest = visible.boundaries(query.device), max(lengths)
        arguments = (query, key, value, starts, starts, longest, longest, dropout, True, False)
        return torch.ops.aten._flash_attention_forward(*arguments, scale=scale)[0]
    # The kernel for older cards has no grouped heads.
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    examples = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in (query, key, value)), strict=True)
    attend = functools.partial(F.scaled_dot_product_attention, dropout_p=dropout, is_causal=True, scale=scale)
    parts = [attend(evened(q, 2), evened(k, 2), evened(v, 2))[0, :, : q.shape[2]] for q, k, v in examples]
    return torch.cat([part.transpose(0, 1) for part in parts])


def _call(
    name: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    segments: Tensor,
    depths: Tensor | None,
    *rest: Tensor | float,
) -> None:
    require_alike("attention", query, key, value)
    (tokens, heads, width), (keys, key_heads, _) = query.shape, key.shape
    require(key.shape == value.shape == (keys, key_heads, width) and heads % key_heads == 0, "The heads do not match")
    fits = spans.shape == (tokens, 2) and int(segments[-1, 1]) == tokens and int(segments[-1, 3]) <= keys
    require(fits, "The mask was made for another number of queries or keys")
    library = library_for(query)
    if library is None:
        raise ValueError(f"No attention kernel for {query.dtype} on {query.device}; use reference_attention")
    inputs = (query.contiguous(), key.contiguous(), value.contiguous(), spans, segments, depths)
    library.call(name, *inputs, len(segments), query.dtype, heads, key_heads, width, *rest)


@op(fake=lambda query, *_: query.new_empty(query.shape))
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    segments: Tensor,
    scale: float,
    cap: float,
    depths: Tensor | None = None,
) -> Tensor:
    """The compiled kernel, given the tensors of a `Visibility`."""
    out = empty(query)
    _call("attention", query, key, value, spans, segments, depths, out, scale, cap)
    return out


@op(fake=lambda grad, query, key, *_: tuple(x.new_empty(x.shape) for x in (query, key, key)))
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    segments: Tensor,
    scale: float,
    cap: float,
    depths: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    require_alike("attention", query, grad)
    require(grad.shape == query.shape, "The gradient must have the query's shape")
    grads = empty(query), empty(key).zero_(), empty(key).zero_()
    _call("attention_backward", query, key, value, spans, segments, depths, grad.contiguous(), *grads, scale, cap)
    return grads
