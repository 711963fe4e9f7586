"""Dtype support as a pure function of device facts, so that a table can test hardware that is not here."""

import re
from dataclasses import dataclass
from typing import Literal

import torch

from lowprec.precision.facts import DeviceFacts

_CPU_FEATURES = {
    torch.bfloat16: {"amx_bf16": "AMX", "avx512_bf16": "AVX512-BF16", "bf16": "Arm BF16"},
    torch.float16: {"amx_fp16": "AMX-FP16", "avx512_fp16": "AVX512-FP16", "fp16_arith": "Arm FP16"},
}
_INT8_FEATURES = {"avx512_vnni": "AVX-512 VNNI", "avx_vnni": "AVX-VNNI", "dot": "Arm's dot product"}
# As in ROCm's "Data types and precision support", and rocWMMA's list of architectures: CDNA, and RDNA from 3 on.
_AMD_NATIVE_BF16 = re.compile(r"gfx(908|90a|94\d|950|1[12]\w\w)")


@dataclass(frozen=True)
class Support:
    level: Literal["native", "emulated", "unsupported"]
    reason: str


def support(dtype: torch.dtype, facts: DeviceFacts) -> Support:
    if dtype == torch.int8:
        return _int8(facts)
    decide = {"cpu": _cpu, "nvidia": _nvidia, "amd": _amd, "apple": _apple}
    return decide[facts.vendor](dtype, facts)


def _cpu(dtype: torch.dtype, facts: DeviceFacts) -> Support:
    if dtype not in _CPU_FEATURES:
        return Support("native", "every CPU has it")
    wanted = _CPU_FEATURES[dtype]
    for feature, label in wanted.items():
        if feature in facts.features:
            return Support("native", f"the CPU has {label}")
    return Support("emulated", f"the CPU has none of {', '.join(wanted.values())}, so lowprec's kernels compute it")


def _int8(facts: DeviceFacts) -> Support:
    """Whether products in eight bits are faster than those in 16."""
    if facts.vendor != "cpu":
        return Support("unsupported", "lowprec multiplies in int8 only on CPUs")
    if "amx_bf16" in facts.features:
        return Support("unsupported", "the CPU has AMX, whose bf16 does more products a cycle than VNNI's int8")
    for feature, label in _INT8_FEATURES.items():
        if feature in facts.features:
            return Support("native", f"the CPU has {label}")
    return Support("unsupported", f"the CPU has none of {', '.join(_INT8_FEATURES.values())}, so it would gain nothing")


def _runs_on(target: str, capability: tuple[int, int]) -> bool:
    """Machine code runs on later minor versions, PTX on anything later, and an `a` target on itself alone."""
    parsed = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", target)
    if parsed is None:
        return False
    built = (int(parsed[2]), int(parsed[3]))
    if parsed[4] == "a":
        return built == capability
    return built <= capability and (built[0] == capability[0] or (parsed[1] == "compute" and not parsed[4]))


def _no_code(what: str, facts: DeviceFacts) -> Support:
    return Support("unsupported", f"this torch build has no code for {what}, only for {', '.join(facts.built_for)}")


def _nvidia(dtype: torch.dtype, facts: DeviceFacts) -> Support:
    has = "compute capability {}.{}".format(*facts.capability)
    if facts.built_for and not any(_runs_on(target, facts.capability) for target in facts.built_for):
        return _no_code(has, facts)
    if dtype == torch.bfloat16 and facts.capability < (8, 0):
        return Support("emulated", f"{has} is below the 8.0 that bf16 hardware needs")
    if dtype == torch.float16 and facts.capability < (5, 3):
        return Support("unsupported", f"{has} is below the 5.3 that fp16 needs")
    return Support("native", has)


def _amd(dtype: torch.dtype, facts: DeviceFacts) -> Support:
    # A generic target, such as gfx11-generic or gfx10-3-generic, serves its whole family.
    families = tuple(t.removesuffix("-generic").replace("-", "") for t in facts.built_for if t.endswith("-generic"))
    if facts.built_for and facts.arch not in facts.built_for and not facts.arch.startswith(families):
        return _no_code(facts.arch, facts)
    if dtype == torch.bfloat16 and not _AMD_NATIVE_BF16.fullmatch(facts.arch):
        return Support("emulated", f"{facts.arch} has no bf16 matrix instructions")
    return Support("native", facts.arch)


def _apple(dtype: torch.dtype, facts: DeviceFacts) -> Support:
    if dtype == torch.float64:
        return Support("unsupported", "Metal has no fp64")
    if dtype == torch.bfloat16 and facts.macos < 14:
        return Support("unsupported", f"bf16 needs macOS 14, and this is macOS {facts.macos}")
    return Support("native", f"macOS {facts.macos}")
