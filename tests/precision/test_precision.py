from types import SimpleNamespace

import pytest
import torch

from lowprec import ConfigError, dtype_support, get_device, get_dtype
from lowprec.notices import notice_once
from lowprec.precision import dtype as dtype_module
from lowprec.precision import facts
from lowprec.precision.facts import DeviceFacts

CUDA_BUILD = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
ROCM_BUILD = ["gfx906", "gfx908", "gfx90a:xnack-", "gfx942", "gfx1030", "gfx1100"]


@pytest.fixture
def install_gpu(monkeypatch):
    """Make torch report GPUs as it would on a machine that has them."""

    def install(name="GPU", capability=(8, 0), arch=None, built_for=None, count=1):
        card = SimpleNamespace(name=name, major=capability[0], minor=capability[1], gcnArchName=arch)
        monkeypatch.setattr(torch.version, "hip", "6.4" if arch else None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for or (ROCM_BUILD if arch else CUDA_BUILD))
        monkeypatch.setattr(torch.mps, "is_available", lambda: False)
        monkeypatch.delenv("LOCAL_RANK", raising=False)

    return install


@pytest.mark.parametrize(
    ("name", "capability", "arch", "bf16", "fp16", "auto"),
    [
        ("Tesla M60", (5, 2), None, "emulated", "unsupported", torch.float32),
        ("V100", (7, 0), None, "emulated", "native", torch.float16),
        ("T4", (7, 5), None, "emulated", "native", torch.float16),
        ("A100", (8, 0), None, "native", "native", torch.bfloat16),
        ("RTX 4090", (8, 9), None, "native", "native", torch.bfloat16),
        ("H100", (9, 0), None, "native", "native", torch.bfloat16),
        ("MI50", (9, 0), "gfx906:sramecc+:xnack-", "emulated", "native", torch.float16),
        ("MI250", (9, 0), "gfx90a:sramecc+:xnack-", "native", "native", torch.bfloat16),
        ("MI300", (9, 4), "gfx942:sramecc+:xnack-", "native", "native", torch.bfloat16),
        ("RX 6800", (10, 3), "gfx1030", "emulated", "native", torch.float16),
        ("RX 7900", (11, 0), "gfx1100", "native", "native", torch.bfloat16),
    ],
)
def test_real_gpus(install_gpu, name, capability, arch, bf16, fp16, auto):
    install_gpu(name, capability, arch)
    device = get_device()
    assert device == torch.device("cuda", 0)
    assert [dtype_support(dtype, device).level for dtype in ("bf16", "fp16", "fp32")] == [bf16, fp16, "native"]
    assert get_dtype("auto", device) == auto


@pytest.mark.parametrize(
    ("device", "bf16", "fp16"),
    [
        (DeviceFacts("cpu", "Zen 3", frozenset({"avx2", "f16c"})), "emulated", "emulated"),
        (DeviceFacts("cpu", "Zen 4", frozenset({"avx512_bf16"})), "native", "emulated"),
        (DeviceFacts("cpu", "Sapphire Rapids", frozenset({"amx_bf16", "avx512_fp16"})), "native", "native"),
        (DeviceFacts("cpu", "Graviton 2", frozenset({"neon", "fp16_arith"})), "emulated", "native"),
        (DeviceFacts("cpu", "Graviton 3", frozenset({"neon", "fp16_arith", "bf16"})), "native", "native"),
        (DeviceFacts("apple", "M1", macos=13), "unsupported", "native"),
        (DeviceFacts("apple", "M1", macos=14), "native", "native"),
    ],
)
def test_real_cpus_and_macs(monkeypatch, device, bf16, fp16):
    monkeypatch.setattr(dtype_module, "device_facts", lambda _: device)
    assert [dtype_support(dtype, "any").level for dtype in ("bf16", "fp16")] == [bf16, fp16]
    assert get_dtype("auto", "any") == (torch.float16 if bf16 == "unsupported" else torch.bfloat16)


@pytest.mark.parametrize("gpus", [0, 1], ids=["a CPU-only build", "a CPU beside an old GPU"])
def test_a_cpu_takes_bf16_whatever_is_beside_it(install_gpu, capsys, gpus):
    install_gpu("K80", (3, 7), count=gpus)
    assert get_dtype("bf16", get_device("cpu")) == get_dtype("auto", "cpu") == torch.bfloat16
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("gpu", "runs"),
    [
        ({"capability": (7, 0), "built_for": ["sm_75", "sm_80", "compute_120"]}, False),
        ({"capability": (12, 0), "built_for": ["sm_90", "sm_90a"]}, False),
        ({"capability": (12, 0), "built_for": ["sm_80", "compute_90"]}, True),
        ({"arch": "gfx1010"}, False),
        ({"arch": "gfx1032", "built_for": ["gfx10-3-generic"]}, True),
    ],
)
def test_a_gpu_needs_code_in_the_torch_build(install_gpu, gpu, runs):
    install_gpu("Card", **gpu)
    assert (dtype_support("fp32", "cuda").level != "unsupported") == runs
    if not runs:
        with pytest.raises(ConfigError, match="Card.*no code for.*device=cpu"):
            get_dtype("auto", "cuda")


def test_unsupported_raises_and_emulated_warns_once(install_gpu, capsys):
    install_gpu("Tesla M60", (5, 2))
    with pytest.raises(ConfigError, match="fp16 is unsupported.*Tesla M60.*dtype=fp32"):
        get_dtype("fp16", "cuda")
    notice_once.cache_clear()
    assert get_dtype("bf16", "cuda") == get_dtype("bf16", "cuda") == torch.bfloat16
    assert capsys.readouterr().err.count("emulated") == 1


def test_dtype_spellings():
    names = {None: torch.float32, "BFloat16": torch.bfloat16, torch.half: torch.float16, "fp64": torch.float64}
    assert {name: get_dtype(name, "cpu") for name in names} == names
    with pytest.raises(ConfigError, match="Unsupported dtype 'int8'"):
        get_dtype(torch.int8, "cpu")
    with pytest.raises(TypeError):
        get_dtype("bf16", None)


def test_device_resolution(install_gpu, monkeypatch):
    install_gpu(count=0)
    with torch.device("meta"):
        assert get_device() == torch.device("cpu")
    for name, message in [
        ("cuda", "not available"),
        ("mps", "not available"),
        ("rocm", "ROCm build"),
        ("tpu", "Unknown"),
    ]:
        with pytest.raises(ConfigError, match=message):
            get_device(name)
    install_gpu(arch="gfx942", count=2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert get_device() == get_device("ROCm") == torch.device("cuda", 1)
    assert get_device("cuda:0") == torch.device("cuda", 0)
    with pytest.raises(ConfigError, match="cuda:2.*absent"):
        get_device("cuda:2")


def test_older_torch_gives_the_same_cpu_features(monkeypatch):
    full = facts.cpu_features()
    probes = {name: value for name, value in vars(torch.cpu).items() if name.startswith("_is_")}
    monkeypatch.setattr(facts, "torch", SimpleNamespace(cpu=SimpleNamespace(**probes), backends=torch.backends))
    assert facts.cpu_features() <= full and ("avx2" in facts.cpu_features()) == ("avx2" in full)
