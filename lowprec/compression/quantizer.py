"""The weights of a model as a method of quantizing leaves them."""

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from lowprec.compression.budget import Budget, parse_size
from lowprec.compression.distill import distill, distill_bytes
from lowprec.compression.gptq.model import gptq_bytes, layer_bytes, round_layers
from lowprec.compression.gptq.windows import CALIBRATION_TOKENS, WINDOW
from lowprec.compression.sensitivity import FITTING_TOKENS, JUDGING_TOKENS, measure_losses
from lowprec.compression.updates import check_update, keeping_update, stochastic_weights
from lowprec.compression.windows import written_windows
from lowprec.config.schema import setting
from lowprec.errors import ConfigError
from lowprec.formats import FLOATS, FORMATS, MIXES
from lowprec.models.memory import PROCESS_BYTES
from lowprec.models.source import ModelSource
from lowprec.models.weights import read_weights, weight_reader
from lowprec.notices import notice, shows_bars
from lowprec.quant import Blocks, parse_format, quantize

Weights = Iterator[tuple[str, Tensor | Blocks]]


@dataclass
class QuantizerConfig:
    """The `quantizer` section: the format to write or the size to fill, and the method of rounding."""

    format: str = setting("q8_0", "q8_0, q6_k, q5_k_m, q4_k_m, q4_0, ...", common=True, instead_of="max_size")
    method: str | None = setting(None, "rtn, gptq or distill; by default gptq below 8 bits")
    distill_tokens: int = setting(128 * WINDOW, "How many tokens distill trains on")
    max_size: str | None = setting(None, "In place of a format, the largest file, such as 92MB", common=True)

    def __post_init__(self) -> None:
        self.format = parse_format(self.format)
        if self.max_size is not None:
            parse_size(self.max_size)
            if self.format != QuantizerConfig.format:
                raise ConfigError("quantizer.max_size takes the place of quantizer.format. Set one, not both.")
        self.method = self.method and self.method.strip().lower()
        if self.method not in (None, "rtn", "gptq", "distill"):
            raise ConfigError(f"Unsupported quantizer.method {self.method!r}. Use rtn, gptq or distill.")
        if self.chosen_method != "rtn" and self.format in FLOATS:
            raise ConfigError(
                f"{self.method} rounds onto blocks, such as q4_0's. For {self.format}, use quantizer.method=rtn."
            )
        if not WINDOW <= self.distill_tokens <= 2**30:
            raise ConfigError(f"quantizer.distill_tokens must be from {WINDOW} to 2^30, not {self.distill_tokens}.")

    @property
    def chosen_format(self) -> str | None:
        """For `write_gguf`: None if `max_size` chooses one for each tensor."""
        return self.format if self.max_size is None else None

    @property
    def chosen_method(self) -> str:
        below_a_byte = self.chosen_format not in (*FLOATS, "q8_0")
        return self.method or ("gptq" if below_a_byte else "rtn")

    @property
    def calibrates(self) -> bool:
        """Whether it needs text, to round by or to choose formats by."""
        return self.chosen_method != "rtn" or self.max_size is not None

    def check(self, source: ModelSource) -> None:
        """Refuse a size that cannot be met, and rounding that would undo a fine-tune."""
        if not source.adapter and (formats := source.block_formats):
            notice(
                f"{source.name} is quantized already ({', '.join(formats)}), and runs as it is. Quantizing it again "
                "regains nothing, and the report compares with that file."
            )
        if self.max_size is None:
            check_update(source, self.format)
            _notice_fallbacks(source, self.format)
        elif Budget(source, self.max_size).fits_all:
            notice(f"All of the model fits {self.max_size} in Q8_0, which is the largest format that max_size chooses.")


def _notice_fallbacks(source: ModelSource, format: str) -> None:
    """Say what a file will hold, if that is mostly not the format of its name."""
    own, plan, layout = MIXES.get(format, format), source.layout.plan(format), source.layout
    sizes = {name: math.prod(layout.shapes[name]) for name, matrix in layout.matrices.items() if not matrix.at_an_end}
    if own not in FORMATS or not sizes:
        return
    too_narrow = sum(size for name, size in sizes.items() if not layout.matrices[name].takes(own))
    if too_narrow > sum(sizes.values()) / 2:
        shares = collections.Counter[str]()
        for name, size in sizes.items():
            shares[plan[name].upper()] += size
        held = ", ".join(f"{size / shares.total():.0%} {name}" for name, size in shares.most_common())
        notice(
            f"This {format} file will hold {'little' if own.upper() in shares else 'no'} {own.upper()}, whose blocks "
            f"of {FORMATS[own].block} do not divide this model's widths. Its layers will be {held}."
        )


def _on_device(formats: dict[str, str], weights: Weights, device: torch.device) -> Weights:
    """Move the tensors that are still to be rounded to where that is fastest."""
    for name, weight in weights:
        yield name, weight.to(device) if isinstance(weight, Tensor) and formats.get(name) in FORMATS else weight


def quantized_weights(
    source: ModelSource,
    quantizer: QuantizerConfig,
    calibration: Tensor | None,
    device: torch.device,
    dtype: torch.dtype,
    seed: int = 0,
) -> Weights:
    """The weights for `write_gguf`, which rounds to nearest whatever is still a tensor.

    The model itself, computing in `dtype`, writes whatever text `calibration` does not supply.
    """
    if not quantizer.calibrates:
        formats = source.layout.plan(quantizer.format)
        weights = _on_device(formats, keeping_update(source, formats, read_weights(source), seed), device)
        yield from tqdm(weights, "Quantizing", len(source.layout.shapes), leave=False, disable=not shows_bars())
        return
    distils = quantizer.chosen_method == "distill"
    given = calibration.numel() if calibration is not None else 0
    wanted = max(0 if given else CALIBRATION_TOKENS, quantizer.distill_tokens - given if distils else 0)
    if given and wanted:
        notice(f"Distilling on {given:,} tokens of the calibration text, and {wanted:,} that the model writes.")
    texts = [calibration] if calibration is not None else []
    texts += [written_windows(source, device, dtype, seed, wanted)] if wanted else []
    first = texts[0] if given else texts[0][: -(-CALIBRATION_TOKENS // texts[0].shape[1])]
    formats = _formats(source, quantizer, first, device, seed)
    stochastic = stochastic_weights(source, formats, quantizer.chosen_method)
    by_gptq = {name: format for name, format in formats.items() if name not in stochastic}
    rounded = iter(()) if quantizer.chosen_method == "rtn" else round_layers(source, by_gptq, first, device)
    if distils:
        windows = [window for text in texts for window in text]
        rounded = iter(
            distill(source, by_gptq, dict(rounded), windows, quantizer.distill_tokens, device, dtype, seed).items()
        )
    pending = dict(formats)
    for name, blocks in rounded:
        del pending[name]
        yield name, blocks
    read = weight_reader(source)
    rest = keeping_update(source, pending, ((name, read(name)) for name in pending), seed)
    for name, weight in _on_device(pending, rest, device):
        format = pending[name]
        if quantizer.max_size is not None and format in FORMATS and isinstance(weight, Tensor):
            weight = quantize(source.layout.by_output(name, weight), format)  # no plan tells `write_gguf` its format
        yield name, weight


def _formats(
    source: ModelSource, quantizer: QuantizerConfig, windows: Tensor, device: torch.device, seed: int
) -> dict[str, str]:
    """Each tensor's format."""
    plan = source.layout.plan(quantizer.format)
    if quantizer.max_size is None or (budget := Budget(source, quantizer.max_size)).fits_all:
        return plan
    by_gptq = quantizer.chosen_method != "rtn"
    return plan | budget.spend(measure_losses(source, budget.candidates, windows, by_gptq, device, seed))


def peak_memory(source: ModelSource, quantizer: QuantizerConfig, calibration: Tensor | None, dtype: torch.dtype) -> int:
    """About how many bytes quantizing and measuring need at once."""
    largest = max(math.prod(shape) for shape in source.layout.shapes.values())
    peak = PROCESS_BYTES + 4 * largest + layer_bytes(source)
    if not quantizer.calibrates:
        return peak
    tokens = CALIBRATION_TOKENS if calibration is None else calibration.numel()
    peak = max(peak, gptq_bytes(source, tokens, source.layout.plan(quantizer.chosen_format or "q4_k_m")))
    if quantizer.max_size is not None:  # every layer's inputs are kept, in 16 bits
        tokens = JUDGING_TOKENS + FITTING_TOKENS
        peak = max(peak, gptq_bytes(source, tokens, {}) + 2 * tokens * source.size.width * len(source.size.layers))
    if quantizer.chosen_method == "distill":
        peak = max(peak, distill_bytes(source, dtype))
    writes = calibration is None or quantizer.chosen_method == "distill"
    return max(peak, source.inference_bytes(dtype, CALIBRATION_TOKENS)) if writes else peak
