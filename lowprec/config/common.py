"""The keys that every recipe takes, and the lines that every run prints."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lowprec.config.interpolation import escape
from lowprec.config.schema import setting
from lowprec.errors import ConfigError
from lowprec.notices import notice
from lowprec.paths import at_revision
from lowprec.shell import quoted

if TYPE_CHECKING:
    import torch

_MOST_THREADS = 1024
_PATH_KEY = re.compile(r"model|adapter|reference|resume_from_checkpoint|.*(_dir|_file|\.source|\.teacher)")


@dataclass
class RecipeConfig:
    """The keys that every recipe has. docs/config.md describes them."""

    recipe: str | None = None
    model: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A hub name, a model's or adapter's folder, an earlier run or a .gguf file",
        common=True,
    )
    adapter: str | None = setting(None, "A LoRA adapter to apply to the model")
    device: str = setting("auto", "cpu, cuda, cuda:1, rocm or mps; auto takes an accelerator")
    dtype: str = setting("auto", "bf16, fp16 or fp32; auto takes what the device has")
    seed: int = setting(0, "Seeds everything random")
    output_dir: str | None = setting(None, "Where results go; by default a new folder in runs/", common=True)
    overwrite: bool = setting(False, "Replace an earlier run in output_dir")
    trust_remote_code: bool = setting(False, "Let a model's folder run its own Python code")
    threads: int | None = setting(None, "CPU threads; by default they follow the machine")
    revision: str | None = setting(None, "A branch, tag or commit of a model on the hub")

    def __post_init__(self) -> None:
        self.model = at_revision(self.model, self.revision)  # so that every recipe follows it, a user's own too
        if not 0 <= self.seed < 2**63:
            raise ConfigError(f"seed must be from 0 to 2^63 - 1, not {self.seed}.")
        if self.threads is not None and not 1 <= self.threads <= _MOST_THREADS:
            raise ConfigError(f"threads must be from 1 to {_MOST_THREADS:,}, not {self.threads}.")


def announce(device: "torch.device", dtype: "torch.dtype") -> None:
    """Print a run's opening line."""
    from lowprec.kernels import kernel_set
    from lowprec.precision import dtype_name

    notice(f"Device: {device}, dtype: {dtype_name(dtype)}, kernels: {kernel_set(device)}")


def command_line(*words: object) -> str:
    """`tune run` and `words`, quoted so that a shell passes each one on unchanged and no path is interpolated."""

    def quote(word: str) -> str:
        key, equals, value = word.partition("=")
        value = escape(value) if _PATH_KEY.fullmatch(key) else value
        return f"{quoted(key)}={quoted(value)}" if equals else quoted(word)

    return " ".join(["tune run", *(quote(str(word)) for word in words)])
