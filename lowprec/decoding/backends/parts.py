"""The CPU decoder's instructions for each kind of mixer and feed-forward part."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowprec.architectures.spec import Attention, Convolution, DeltaRule, DenseAndExperts, Experts, FeedForward
from lowprec.decoding.backends.builder import Builder, Weight
from lowprec.kernels.program import Choices

_UNIT_EPS = 1e-6  # added to a key's or query's squared length, before the delta rule divides by its root


def attention(code: Builder, mixer: Attention) -> None:
    program, normed = code.program, code.enter("attn_norm")
    mixed = code.columns("mixed", mixer.heads * mixer.head_width)
    key_columns = 0 if mixer.keys_from is not None else mixer.key_heads * mixer.head_width
    x, gates = _attention_inputs(code, mixer, normed, len(mixed) + 2 * key_columns)
    queries, keys, values = x[: len(mixed)], x[len(mixed) :][:key_columns], x[len(mixed) + key_columns :]
    if mixer.normed_values and key_columns:
        gain = torch.ones(mixer.head_width, device="cpu")
        program.norm(keys if mixer.values_are_keys else values, values, gain, code.spec.norm_eps)
    elif mixer.values_are_keys and key_columns:
        program.multiply(keys, values)
    for norm, part in (("attn_q_norm", queries), ("attn_k_norm", keys)):
        if code.has(f"{norm}.weight"):
            code.norm(norm, part, part)
    angles = code.angles_of(mixer.rotary)
    if mixer.rotary and mixer.rotary.growth:
        angles, factor = angles[:-1], angles[-1:]
        program.multiply(queries, queries, other=factor)
    keys_of = None if mixer.keys_from is None else code.cached_keys[f"blk.{mixer.keys_from}."]
    code.cached_keys[code.prefix] = program.attend(
        x, mixed, mixer.head_width, angles, mixer.scale, mixer.cap, mixer.window, keys_of
    )
    if mixer.gated:
        program.multiply(gates, mixed, "sigmoid", mixed)
    code.leave("attn_output", mixed, "post_attention_norm")


def _attention_inputs(code: Builder, mixer: Attention, normed: range, width: int) -> tuple[range, range]:
    """`width` columns for the queries, keys and values, and those of the gates."""
    modules = [module for module in ("attn_qkv", "attn_q", "attn_k", "attn_v") if code.has(f"{module}.weight")]
    parts: list[tuple[Weight, Tensor | None]] = [(code.matrix(name), code.optional(f"{name}.bias")) for name in modules]
    gate_count = mixer.heads * mixer.head_width * mixer.gated
    if mixer.gated:  # the gates' rows go first, apart from the queries'
        weight, bias = parts[0]
        rows = torch.arange(2 * gate_count, device="cpu").view(mixer.heads, 2, -1)
        parts[:1] = [
            (weight[own], bias if bias is None else bias[own]) for own in rows.transpose(0, 1).flatten(1).flip(0)
        ]
    out = code.project_into(parts, normed, code.columns("qkv", gate_count + width))
    return out[gate_count:], out[:gate_count]


def convolution(code: Builder, mixer: Convolution) -> None:
    program, width = code.program, code.spec.width
    projected = code.project(["shortconv.in_proj"], code.enter("attn_norm"), "qkv")
    before, after, x = projected[:width], projected[width : 2 * width], projected[2 * width :]
    program.multiply(x, x, other=before)
    program.convolve(x, code.take("shortconv.conv.weight"))
    program.multiply(x, x, other=after)
    code.leave("shortconv.out_proj", x)


def delta_rule(code: Builder, mixer: DeltaRule) -> None:
    program, key_columns = code.program, mixer.key_heads * mixer.key_width
    mixed = code.columns("mixed", mixer.value_heads * mixer.value_width)
    projected = code.project(["attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"], code.enter("attn_norm"), "qkv")
    x, rest = projected[: 2 * key_columns + len(mixed)], projected[2 * key_columns + len(mixed) :]
    program.convolve(x, code.take("ssm_conv1d.weight"), "silu")
    # An RMS norm leaves a length of the width's root. Keys are to have a length of 1, and queries of 1 over that root.
    for part, power in ((x[:key_columns], -1.0), (x[key_columns:][:key_columns], -0.5)):
        gain = torch.full((mixer.key_width,), mixer.key_width**power, dtype=torch.float32, device="cpu")
        program.norm(part, part, gain, _UNIT_EPS / mixer.key_width)
    program.delta_rule(x, mixed, mixer.key_heads, rest[len(mixed) :], code.take("ssm_a"), code.take("ssm_dt.bias"))
    program.multiply(rest[: len(mixed)], mixed, "silu", code.norm("ssm_norm", mixed, mixed))
    code.leave("ssm_out", mixed)


def _inner(code: Builder, part: FeedForward, normed: range, suffix: str = "") -> range:
    """What the down projection takes."""
    x = code.project([f"ffn_gate_up{suffix}", f"ffn_gate{suffix}", f"ffn_up{suffix}"], normed, "inner")
    code.program.multiply(x[: part.width], x[: part.width], part.activation, x[part.width :])
    return x[: part.width]


def feed_forward(code: Builder, part: FeedForward) -> None:
    code.leave("ffn_down", _inner(code, part, code.enter("ffn_norm")), "post_ffw_norm")


def _route(code: Builder, part: Experts, x: range, scale: float) -> Choices:
    """The router stays in fp32, since a small error there changes which experts run."""
    scores = code.columns("scores", part.count)
    code.program.project(x, scores, code.pack(code.take("ffn_gate_inp.weight").float()))
    own = code.optional("ffn_down_exps.scale")
    gains = (torch.ones(part.count, device="cpu") if own is None else own).float() * part.scale * scale
    bias = code.optional("exp_probs_b.bias")
    return code.program.route(scores, part.used, part.sigmoid, part.normalized, bias, gains)


def _run_experts(code: Builder, part: Experts, choices: Choices, x: range, out: range, add: bool) -> None:
    up, down = (code.pack(code.matrix(name), count=part.count) for name in ("ffn_gate_up_exps", "ffn_down_exps"))
    code.program.experts(x, out, choices, up, down, part.activation, add=add)


def experts(code: Builder, part: Experts) -> None:
    normed = code.enter("ffn_norm")
    _run_experts(code, part, _route(code, part, normed, code.spec.residual_scale), normed, code.hidden, add=True)
    if part.shared:
        inner, gate = _inner(code, part.shared, normed, "_shexp"), code.project(["ffn_gate_inp_shexp"], normed, "gate")
        code.program.multiply(gate, gate, "sigmoid")
        code.program.multiply(inner, inner, other=gate)
        code.leave("ffn_down_shexp", inner)


def dense_and_experts(code: Builder, part: DenseAndExperts) -> None:
    width, normed = code.spec.width, code.enter("ffn_norm")
    total = code.project(["ffn_down"], _inner(code, part.dense, normed), "total")
    code.norm("post_ffw_norm_1", total, total)
    code.program.norm(code.hidden, normed, code.take("ffn_gate_inp.scale").float() * width**-0.5, code.spec.norm_eps)
    choices = _route(code, part.experts, normed, 1.0)
    _run_experts(code, part.experts, choices, code.enter("pre_ffw_norm_2"), normed, add=False)
    code.norm("post_ffw_norm_2", normed, total, add=True)
    code.norm("post_ffw_norm", total, code.hidden, code.spec.residual_scale, add=True)


PARTS: dict[type, Callable[[Builder, Any], None]] = {
    Attention: attention,
    Convolution: convolution,
    DeltaRule: delta_rule,
    FeedForward: feed_forward,
    Experts: experts,
    DenseAndExperts: dense_and_experts,
}
