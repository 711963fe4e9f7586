"""What the names of GGUF files say: which are parts of one model, and how each model is quantized."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![A-Z0-9])((?:UD-)?[IT]?Q\d(?:_[A-Z0-9]+)*|MXFP4(?:_MOE)?|BF16|FP?16|FP?32)(?![A-Z0-9])"
)
# Heads that guess tokens for a model. A whole model that has one inside says MTP in capitals, and is in no such folder.
_DRAFT = re.compile(r"(mtp|dflash|eagle3|dspark)-[^/]*$|(?i:(^|/)(mtp|dflash|eagle3|dspark)(/|-[^/]*$))")
_IMPORTANCE_MATRIX = re.compile(r"(^|[._-])imatrix(_[a-z]+)?\.gguf$", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(name: str) -> list[str]:
    """The names of all parts of the model of which `name` is one, in order. A whole file is its only part."""
    if not (part := _PART.fullmatch(name)) or not int(part["count"]):
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}" for number in numbers]


def models_among(names: Iterable[str]) -> list[str]:
    """Each GGUF model once, by the name of its first part. Draft heads count only where there is nothing else."""
    files = (name for name in names if is_gguf(name))
    models = sorted({parts_of(name)[0] for name in files if _is_a_model(PurePosixPath(name).name)})
    return [name for name in models if not _DRAFT.search(name)] or models


def _is_a_model(name: str) -> bool:
    """Repositories keep vision towers and importance matrices beside their models, whose names may mention one."""
    is_quantized = "Q" in (quantization_of(name) or "")
    return "mmproj" not in name.lower() and (is_quantized or not _IMPORTANCE_MATRIX.search(name))


def quantization_of(name: str) -> str | None:
    """Such as Q4_K_M: the last such word in a path, in capitals."""
    found = _QUANTIZATION.findall(name.upper())
    return found[-1].replace("FP16", "F16").replace("FP32", "F32") if found else None
