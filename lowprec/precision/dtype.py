"""Turn a config's dtype into a torch dtype that the device can compute in."""

import torch

from lowprec.errors import ConfigError
from lowprec.notices import notice_once
from lowprec.precision.facts import device_facts
from lowprec.precision.support import Support, support

_NAMES = {
    torch.bfloat16: ("bf16", "bfloat16"),
    torch.float16: ("fp16", "float16", "f16", "half"),
    torch.float32: ("fp32", "float32", "f32", "float"),
    torch.float64: ("fp64", "float64", "f64", "double"),
}


def dtype_name(dtype: torch.dtype) -> str:
    """The spelling that configs use, such as `bf16`."""
    return _NAMES[dtype][0]


def _spelling(dtype: str | torch.dtype | None) -> str:
    return "fp32" if dtype is None else str(dtype).strip().lower().removeprefix("torch.")


def _parse(dtype: str | torch.dtype | None) -> torch.dtype:
    text = _spelling(dtype)
    for parsed, names in _NAMES.items():
        if text in names:
            return parsed
    hint = " To train with 8-bit products, set compute_dtype=int8." if text == "int8" else ""
    raise ConfigError(f"Unsupported dtype {text!r}. Use auto, bf16, fp16 or fp32.{hint}")


def parse_compute_dtype(value: str | torch.dtype) -> str:
    if (name := _spelling(value)) not in ("auto", "int8"):
        raise ConfigError(f"compute_dtype must be auto or int8, not {value!r}. What is stored is set by dtype.")
    return name


def dtype_support(dtype: str | torch.dtype | None, device: str | torch.device) -> Support:
    """Whether `device` computes `dtype` natively, by emulation or not at all, and why.

    `int8` is native only where it is faster than 16 bits.
    """
    return support(torch.int8 if _spelling(dtype) == "int8" else _parse(dtype), device_facts(device))


def get_dtype(dtype: str | torch.dtype | None, device: str | torch.device) -> torch.dtype:
    """Validate `dtype` for `device`. None is fp32; `auto` is bf16, or fp16 on a GPU without native bf16."""
    if device is None:
        raise TypeError("get_dtype needs the device that will compute; pass the result of get_device()")
    facts = device_facts(device)
    usable = [d for d in _NAMES if d != torch.float64 and support(d, facts).level == "native"]
    if str(dtype).strip().lower() == "auto":
        chosen = usable[0] if usable and facts.vendor != "cpu" else torch.bfloat16
    else:
        chosen = _parse(dtype)
    verdict = support(chosen, facts)
    remedy = f"dtype={dtype_name(usable[0])}" if usable else "device=cpu, or a torch build for this GPU"
    problem = f"{dtype_name(chosen)} is {verdict.level} on {device} ({facts.name}): {verdict.reason}."
    if verdict.level == "unsupported":
        raise ConfigError(f"{problem} Use {remedy}.")
    if verdict.level == "emulated" and facts.vendor != "cpu":
        notice_once(f"{problem} It will be slow; {remedy} is faster.")
    return chosen


def instead_of_fp16(device: torch.device) -> torch.dtype:
    """For a model that overflows fp16."""
    return torch.float32 if dtype_support("bf16", device).level == "unsupported" else torch.bfloat16
