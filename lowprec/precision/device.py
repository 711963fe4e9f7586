"""Resolve a config's device name against the hardware that is present."""

import os

import torch

from lowprec.errors import ConfigError

_KINDS = ("cpu", "cuda", "rocm", "mps")


def device_count(kind: str) -> int:
    if kind == "cuda":
        return torch.cuda.device_count() if torch.cuda.is_available() else 0
    return int(kind == "cpu" or torch.backends.mps.is_available())


def get_device(name: str | torch.device | None = None) -> torch.device:
    """The named device or, for None and `auto`, an accelerator at index `LOCAL_RANK`, else the CPU.

    A device that is absent is an error, never the CPU.
    """
    text = "auto" if name is None else str(name).strip().lower()
    if text == "auto":
        text = next((kind for kind in ("cuda", "mps") if device_count(kind)), "cpu")
    kind, colon, index = text.partition(":")
    if kind not in _KINDS or (colon and not index.isdecimal()):
        raise ConfigError(f"Unknown device {text!r}. Use auto, {', '.join(_KINDS)}, or an index as in cuda:1.")
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "rocm":
        if torch.version.hip is None:
            raise ConfigError(
                f"device=rocm needs a ROCm build of torch, and this is {torch.__version__}. "
                "Install one, or use device=cpu."
            )
        kind = "cuda"
    count = device_count(kind)
    if count == 0:
        raise ConfigError(
            f"device={text} is not available: torch {torch.__version__} finds no such device here. "
            "Use device=cpu, or see `tune doctor`."
        )
    position = int(index or os.environ.get("LOCAL_RANK", "0"))
    if position >= count:
        origin = f"device={text}" if index else f"LOCAL_RANK={position}"
        raise ConfigError(f"{origin} names a device that is absent: this machine has {kind}:0 to {kind}:{count - 1}.")
    return torch.device(kind, position)
