"""Train a quantized model's scales toward the original's predictions. The codes stay as GPTQ chose them."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lowprec.calibration.windows import WINDOW
from lowprec.data.examples import Examples, TokenFile
from lowprec.formats.plan import only_blocks
from lowprec.models.assemble import Blueprint
from lowprec.models.source import ModelSource
from lowprec.models.transforms import layer_holding
from lowprec.models.weights import weight_reader
from lowprec.nn.quantized import RescaledLinear
from lowprec.quant import Blocks
from lowprec.training import Run, TrainingConfig, train
from lowprec.training.objectives.distillation import Distillation
from lowprec.training.settings import OptimizerConfig, SchedulerConfig

LR = 2e-3  # of a scale's logarithm
_WARMUP_DIVISOR = 16  # the first sixteenth of the steps warm up


@dataclasses.dataclass
class _Rounded:
    """A model's weights, with some replaced by their blocks."""

    source: ModelSource
    blocks: dict[str, Blocks]

    def files(self) -> list[Path]:
        return self.source.weight_files()

    def reader(self, blocks: bool) -> Callable[[str], Tensor | Blocks]:
        read = weight_reader(self.source)
        return lambda name: self.blocks.get(name) or read(name)


def _as_examples(windows: Sequence[Tensor]) -> Examples:
    file = TokenFile()
    for window in windows:
        file.append(window.tolist(), trained=np.arange(len(window)) > 0)
    return file.finish()


def _settings(examples: Examples, tokens: int, seed: int) -> TrainingConfig:
    """Steps of about `WINDOW` tokens, and `tokens` in all."""
    mean_length = examples.lengths.mean()
    batch_size = max(1, round(WINDOW / mean_length))
    steps = max(1, round(tokens / (batch_size * mean_length)))
    return TrainingConfig(
        seed=seed,
        max_steps=steps,
        batch_size=batch_size,
        optimizer=OptimizerConfig(LR, betas=[0.9, 0.99], eps=1e-12, weight_decay=0.0),
        lr_scheduler=SchedulerConfig("linear", num_warmup_steps=steps // _WARMUP_DIVISOR),
    )


def distill(
    source: ModelSource,
    formats: dict[str, str],
    rounded: dict[str, Blocks],
    windows: Sequence[Tensor],
    tokens: int,
    device: torch.device,
    dtype: torch.dtype,
    seed: int,
) -> dict[str, Blocks]:
    """`rounded`, after training its layers on about `tokens` of `windows`. A head stays as it is."""
    trained = [name for name in rounded if not source.layout.matrices[name].at_an_end]
    if not trained:
        return rounded
    blueprint = Blueprint(dataclasses.replace(source, stored=_Rounded(source, rounded), adapter=None))
    blueprint.formats = only_blocks(formats)
    student = blueprint.build(device, dtype).requires_grad_(False)
    layers = {}
    for name in trained:
        module = layer_holding(name)
        layers[name] = RescaledLinear(student.model.get_submodule(module), dtype)
        student.model.set_submodule(module, layers[name])
    examples = _as_examples(windows)
    run = Run(_settings(examples, tokens, seed), source, examples, None, device, dtype, embedded=True)
    train(student, run, output=None, objective=Distillation.imitating(source))
    return rounded | {name: Blocks(layer.format, layer.matrix().data.cpu()) for name, layer in layers.items()}


def distill_bytes(source: ModelSource, dtype: torch.dtype) -> int:
    """The teacher; the student's blocks, with their gains and optimizer state; a window's activations and logits."""
    kept = source.size.kept_for_backward(fused=False) + 5 * source.config.vocab_size
    return source.inference_bytes(dtype, 0) + source.parameter_count * 5 // 4 + dtype.itemsize * WINDOW * kept
