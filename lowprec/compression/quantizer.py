"""The weights of a model as a method of quantizing leaves them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lowprec.compression.windows import CALIBRATION_TOKENS, written_windows
from lowprec.errors import ConfigError
from lowprec.models.gguf.write import stored_formats
from lowprec.models.layerwise import Layerwise
from lowprec.models.source import PROCESS_BYTES, ModelSource
from lowprec.models.weights import read_weights, weight_reader
from lowprec.notices import notice
from lowprec.quant import Blocks, parse_format
from lowprec.quant.blocks import BLOCK_FORMATS
from lowprec.quant.gptq import gptq

Weights = Iterator[tuple[str, Tensor | Blocks]]


@dataclass
class QuantizerConfig:
    format: str = "q8_0"
    method: str | None = None

    def __post_init__(self) -> None:
        self.format = parse_format(self.format)
        self.method = self.method and self.method.strip().lower()
        if self.method not in (None, "rtn", "gptq"):
            raise ConfigError(f"Unsupported quantizer.method {self.method!r}. Use rtn or gptq.")
        if self.method == "gptq" and self.format not in BLOCK_FORMATS:
            raise ConfigError(
                f"gptq rounds onto {', '.join(BLOCK_FORMATS)}. For {self.format}, use quantizer.method=rtn."
            )

    @property
    def chosen_method(self) -> str:
        return self.method or ("gptq" if self.format in ("q4_0", "iq4_nl") else "rtn")

    def check(self, source: ModelSource) -> None:
        """A QLoRA update is smaller than its base's step, so rounding onto that same grid takes it away again."""
        if source.trained_on_format != self.format:
            return
        remedy = f"Use quantizer.format={' or '.join(name for name in BLOCK_FORMATS[::-1] if name != self.format)}."
        if self.format == "q8_0":
            remedy = "quantizer.format=bf16 keeps all of it."
        problem = f"This model was fine-tuned on a {self.format} base, and rounding onto the same grid"
        if self.chosen_method == "rtn" and self.format != "q8_0":
            raise ConfigError(f"{problem} would erase what it learned. {remedy}")
        notice(f"{problem} loses part of what it learned. {remedy}")


def quantized_weights(
    source: ModelSource,
    quantizer: QuantizerConfig,
    calibration: Tensor | None,
    device: torch.device,
    dtype: torch.dtype,
    seed: int = 0,
) -> Weights:
    """The weights for `write_gguf`, which rounds to nearest whatever is still a tensor.

    Without `calibration` windows, gptq first has the model write some, computing in `dtype`.
    """
    if quantizer.chosen_method == "rtn":
        yield from tqdm(read_weights(source), "Quantizing", len(source.layout.shapes), leave=False, disable=None)
        return
    if calibration is None:
        calibration = written_windows(source, device, dtype, seed)
    pending = stored_formats(source, quantizer.format)
    model = Layerwise(source, calibration, device)
    for index in tqdm(range(len(model)), "Quantizing", unit="layer", leave=False, mininterval=5):
        for name, blocks in _gptq_layer(source, model, index, pending):
            del pending[name]
            yield name, blocks
    read = weight_reader(source)
    yield from ((name, read(name)) for name in pending)


def _gptq_layer(source: ModelSource, model: Layerwise, index: int, formats: dict[str, str]) -> Weights:
    with model.layer(index) as modules:
        matrices = {f"{name}.weight": module for name, module in modules.items()}
        matrices = {name: module for name, module in matrices.items() if formats.get(name) in BLOCK_FORMATS}
        inputs = _Inputs(matrices)
        model.advance(index)
        for names, hessian in inputs.groups():
            weights = [matrices[name].get_parameter("weight").detach() for name in names]
            weights = [w.T if name in source.layout.transposed else w for name, w in zip(names, weights, strict=True)]
            blocks = gptq(torch.cat(weights), hessian, formats[names[0]])
            for name, data in zip(names, blocks.data.split([len(weight) for weight in weights]), strict=True):
                yield name, Blocks(blocks.format, data)


class _Inputs:
    """Sums XᵀX over the inputs of linear modules, once for those that share theirs, as Q, K and V do."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._names = {module: name for name, module in modules.items()}
        self._hooks = [module.register_forward_pre_hook(self._add) for module in modules.values()]
        self._hessians: dict[str, Tensor] = {}
        self._leaders: dict[str, str] = {}
        self._last: tuple[Tensor | None, str] = None, ""

    def _add(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        name = self._names[module]
        if args[0] is not self._last[0]:
            self._last = args[0], name
            rows = args[0].flatten(0, -2)
            if name not in self._hessians:
                self._hessians[name] = rows.new_zeros(rows.shape[1], rows.shape[1])
            for start in range(0, rows.shape[1], 256):  # the upper triangle only, which halves the work
                self._hessians[name][start : start + 256, start:].addmm_(
                    rows[:, start : start + 256].T, rows[:, start:]
                )
        self._leaders[name] = self._last[1]

    def groups(self) -> Iterator[tuple[list[str], Tensor]]:
        for hook in self._hooks:
            hook.remove()
        for leader in list(self._hessians):
            upper = self._hessians.pop(leader).triu_()
            yield [name for name, its in self._leaders.items() if its == leader], upper + upper.triu(1).T


def peak_memory(source: ModelSource, quantizer: QuantizerConfig, calibration: Tensor | None, dtype: torch.dtype) -> int:
    """About how many bytes quantizing and measuring need at once."""
    sizes = sorted(math.prod(shape) for shape in source.layout.shapes.values())
    layer = 4 * (source.parameter_count - sizes[-1]) // source.config.num_hidden_layers
    peak = PROCESS_BYTES + 4 * sizes[-1] + layer
    if quantizer.chosen_method == "rtn":
        return peak
    width = source.config.hidden_size
    inner = getattr(source.config, "intermediate_size", 4 * width)
    tokens = CALIBRATION_TOKENS if calibration is None else calibration.numel()
    peak = max(peak, PROCESS_BYTES + 4 * layer + 32 * inner**2 + 4 * width * tokens)
    return max(peak, source.inference_bytes(dtype, tokens)) if calibration is None else peak
