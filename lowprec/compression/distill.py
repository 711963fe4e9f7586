"""Train a quantized model's scales toward the original's predictions. The codes stay as GPTQ chose them."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from lowprec.compression.windows import WINDOW
from lowprec.data.examples import TokenFile
from lowprec.distributed.world import World
from lowprec.formats.plan import only_blocks
from lowprec.kernels.memory import reusing
from lowprec.models.assemble import Blueprint
from lowprec.models.causal_lm import Batch, CausalLM
from lowprec.models.source import ModelSource
from lowprec.models.weights import weight_reader
from lowprec.nn.quantized import RescaledLinear
from lowprec.quant import Blocks
from lowprec.training import loop
from lowprec.training.plan import Plan, token_budget
from lowprec.training.run import Course
from lowprec.training.settings import OptimizerConfig, SchedulerConfig, TrainingConfig
from lowprec.training.updater import Updater

LR = 2e-3  # of a scale's logarithm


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


class _Pupil(CausalLM):
    """`student`, with its divergence from `teacher` for a loss."""

    def __init__(self, student: CausalLM, teacher: CausalLM) -> None:
        super().__init__(student.model, student.device)
        self.packs = student.packs and teacher.packs
        self._pair = student, teacher  # not as submodules: the teacher is never trained

    def forward(self, batch: Batch, probe: Callable[[Batch], Tensor] | None = None) -> Tensor:
        self.eval()  # dropout would be noise that the teacher does not share
        with torch.no_grad():
            wanted = self._pair[1].head_and_states(batch)
        head, states = self._pair[0].head_and_states(batch)
        return head.divergence(states, *wanted)


def _course(windows: Sequence[Tensor], tokens: int, device: torch.device, dtype: torch.dtype, seed: int) -> Course:
    file = TokenFile()
    for window in windows:
        file.append(window.tolist(), np.arange(len(window)) > 0)
    examples = file.finish()
    size = max(1, round(WINDOW / examples.lengths.mean()))
    steps = max(1, round(tokens / (size * examples.lengths.mean())))
    optimizer, schedule = OptimizerConfig(LR, [0.9, 0.99], 1e-12, 0.0), SchedulerConfig("linear", steps // 16)
    cfg = TrainingConfig(seed=seed, max_steps=steps, optimizer=optimizer, lr_scheduler=schedule)
    return Course(cfg, examples, Plan(cfg, len(examples), size), token_budget(device), dtype, World())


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
    """`rounded`, after training on about `tokens` of `windows`."""
    if not rounded:
        return {}
    blueprint = Blueprint(dataclasses.replace(source, stored=_Rounded(source, rounded), adapter=None))
    blueprint.formats = only_blocks(formats)
    student = blueprint.build(device, dtype).requires_grad_(False)
    layers = {}
    for name in rounded:
        module = name.removesuffix(".weight")
        layers[name] = RescaledLinear(student.model.get_submodule(module), dtype)
        student.model.set_submodule(module, layers[name])
    pupil, course = (
        _Pupil(student, Blueprint(source).build(device, dtype)),
        _course(windows, tokens, device, dtype, seed),
    )
    gains: dict[str, Tensor] = {name: layer.gain for name, layer in layers.items()}
    with torch.enable_grad(), reusing(), contextlib.closing(Updater(course.cfg, gains, dtype)) as updater:
        for step in (bar := tqdm(range(1, course.plan.steps + 1), "Distilling", leave=False, mininterval=5)):
            bar.set_postfix_str(f"KL {loop.train_step(pupil, updater, course, step)['loss']:.4f}", refresh=False)
        updater.check_weights()
    return {name: Blocks(layer.format, layer.matrix().data.cpu()) for name, layer in layers.items()}


def distill_bytes(source: ModelSource, dtype: torch.dtype) -> int:
    """The teacher; the student's blocks, with their gains and optimizer state; a window's activations and logits."""
    config = source.config
    inner = getattr(config, "intermediate_size", 4 * config.hidden_size)
    kept = config.num_hidden_layers * (8 * config.hidden_size + 3 * inner) + 5 * config.vocab_size
    return source.inference_bytes(dtype, 0) + source.parameter_count * 5 // 4 + dtype.itemsize * WINDOW * kept
