"""The few facts about a device that decide which dtypes it supports."""

import platform
from dataclasses import dataclass
from typing import Literal

import torch

from lowprec.precision.device import get_device
from lowprec.precision.kinds import kind_of, runtime_of


@dataclass(frozen=True)
class DeviceFacts:
    vendor: Literal["cpu", "nvidia", "amd", "apple"]
    name: str
    features: frozenset[str] = frozenset()  # CPU, as torch.cpu.get_capabilities names them
    capability: tuple[int, int] = (0, 0)  # NVIDIA
    arch: str = ""  # AMD, such as gfx90a
    built_for: tuple[str, ...] = ()  # the GPU targets that this torch build has code for
    macos: int = 0


def cpu_features() -> frozenset[str]:
    """What the CPU and the OS both support, detected by torch in code built without ISA flags."""
    if hasattr(torch.cpu, "get_capabilities"):
        return frozenset(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    # torch 2.10 has only these narrower probes.
    level = torch.backends.cpu.get_cpu_capability()
    found = {
        ("avx2", "fma3", "f16c"): level in ("AVX2", "AVX512"),
        ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"): level == "AVX512",
        ("avx512_vnni",): torch.cpu._is_vnni_supported(),
        ("avx512_bf16",): torch.cpu._is_avx512_bf16_supported(),
        ("amx_bf16",): torch.cpu._is_amx_tile_supported(),
        ("amx_fp16",): torch.cpu._is_amx_fp16_supported(),
        ("neon",): platform.machine().lower() in ("aarch64", "arm64"),
    }
    return frozenset(name for names, present in found.items() if present for name in names)


def device_facts(device: str | torch.device) -> DeviceFacts:
    device = get_device(device)
    if kind_of(device).is_cpu:
        return DeviceFacts("cpu", f"{platform.machine()} CPU", features=cpu_features())
    if kind_of(device).interface == "mps":
        return DeviceFacts("apple", "Apple GPU", macos=int(platform.mac_ver()[0].partition(".")[0]))
    gpu = runtime_of(device).get_device_properties(device)
    built_for = tuple(target.partition(":")[0] for target in runtime_of(device).get_arch_list())
    if torch.version.hip is not None:  # first, because ROCm reports a compute capability too
        return DeviceFacts("amd", gpu.name, arch=gpu.gcnArchName.partition(":")[0], built_for=built_for)
    return DeviceFacts("nvidia", gpu.name, capability=(gpu.major, gpu.minor), built_for=built_for)
