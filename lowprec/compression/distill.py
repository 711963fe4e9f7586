"""Train a quantized model's scales toward the original's predictions. The codes stay as GPTQ chose them."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lowprec.compression.gptq.windows import WINDOW
from lowprec.compression.quality import Logits, compare_logits
from lowprec.compression.windows import MEASURING_TOKENS
from lowprec.data.examples import Examples, TokenFile
from lowprec.formats.plan import only_blocks
from lowprec.kernels.close_products import CloseProducts
from lowprec.models.source import ModelSource
from lowprec.models.stored import StoredWeights
from lowprec.models.weights import weight_reader
from lowprec.nn.quantized import RescaledLinear
from lowprec.notices import notice
from lowprec.quant import Blocks
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.transforms import layer_holding
from lowprec.training import Run, train
from lowprec.training.datasets import TrainingData
from lowprec.training.objectives.distillation import Distillation
from lowprec.training.settings import OptimizerConfig, SchedulerConfig, TrainingConfig

LR = 2e-3  # of a scale's logarithm
_WARMUP_DIVISOR = 16  # the first sixteenth of the steps warm up
# The less GPTQ has left to repair, the more of what training does is noise. So held-out text says how much to keep.
SHARES = 0.0, 0.125, 0.25, 0.5, 1.0
_HELD_OUT_EVERY = 16  # windows


@dataclasses.dataclass
class _Rounded(StoredWeights):
    """A model's weights, with some replaced by their blocks."""

    source: ModelSource
    blocks: dict[str, Blocks]

    def files(self) -> list[Path]:
        return self.source.weight_files()

    def reader(self, blocks: bool) -> Callable[[str], Tensor | Blocks]:
        read = weight_reader(self.source)
        return lambda name: self.blocks.get(name) or read(name)


def _with_blocks(source: ModelSource, blocks: dict[str, Blocks]) -> ModelSource:
    return dataclasses.replace(source, stored=_Rounded(source, blocks), adapter=None)


def _hold_out(windows: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """The windows to train on, and a few from all over the text to judge by. A lone window serves as both."""
    length = min(map(len, windows))
    held = range(len(windows))[::-_HELD_OUT_EVERY][: MEASURING_TOKENS // length or 1]
    others = [window for index, window in enumerate(windows) if index not in held]
    return others or list(windows), torch.stack([windows[index][:length] for index in held])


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
    blueprint = Blueprint(_with_blocks(source, rounded))
    blueprint.formats = only_blocks(formats)
    student = blueprint.build(device, dtype).requires_grad_(False)
    layers = {}
    for name in trained:
        module = layer_holding(name)
        layers[name] = RescaledLinear(student.model.get_submodule(module), dtype)
        student.model.set_submodule(module, layers[name])
    windows, held_out = _hold_out(windows)
    examples = _as_examples(windows)
    run = Run(_settings(examples, tokens, seed), source, TrainingData(examples), device, dtype, embedded=True)
    train(student, run, output=None, objective=Distillation.imitating(source))

    def keeping(share: float) -> dict[str, Blocks]:
        return rounded | {name: Blocks(layer.format, layer.blocks_at(share).cpu()) for name, layer in layers.items()}

    return keeping(_best_share(source, keeping, held_out, device))


def _best_share(
    source: ModelSource, keeping: Callable[[float], dict[str, Blocks]], held_out: Tensor, device: torch.device
) -> float:
    """The share of what training changed with which the model comes nearest to the original on `held_out`."""
    lost = {}
    with CloseProducts():
        expected = Logits(source, held_out, device)
        for share in SHARES:
            found = Logits(_with_blocks(source, keeping(share)), held_out, device)
            lost[share] = compare_logits(expected, found)["kl_divergence"]
            del found  # it holds a copy of the blocks
    if best := min(lost, key=lost.__getitem__):
        notice(f"Distilling took the KL divergence on held-out text from {lost[0]:.3g} to {lost[best]:.3g}.")
    else:
        notice("Distilling did not improve on gptq for held-out text, so the file is that of gptq.")
    return best


def distill_bytes(source: ModelSource, dtype: torch.dtype) -> int:
    """The teacher; the student's blocks, with their gains and optimizer state; a window's activations and logits."""
    kept = source.size.kept_for_backward(fused=False) + 5 * source.config.vocab_size
    return source.inference_bytes(dtype, 0) + source.parameter_count * 5 // 4 + dtype.itemsize * WINDOW * kept
