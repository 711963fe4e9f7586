"""Measure how much KL divergence each matrix would add in each format, in one pass forward and one back.

A sample of a matrix's rows is really rounded, and the gradients say what their errors do to the predictions. Errors
of different rows are unrelated, so their losses add up. GPTQ fits the rows on other windows than those that judge them.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lowprec.compression.gptq.model import Inputs, hessian_of
from lowprec.compression.layerwise_gradients import LayerwiseGradients
from lowprec.errors import RunError
from lowprec.kernels.close_products import CloseProducts
from lowprec.models.source import ModelSource
from lowprec.quant import dequantize, quantize
from lowprec.quant.gptq import Compensation

Losses = dict[str, dict[str, float]]  # in nats a token, by matrix and format

JUDGING_TOKENS, FITTING_TOKENS = 2048, 4096
_ROWS = 128  # drawn from a matrix in a layer
_ROWS_OUTSIDE = 1024  # and from an embedding or a head, which is far larger and has one gradient for all windows


class Sample:
    """Some rows of a matrix [outputs, inputs]. Those that look costly by `gradient` are drawn more often."""

    def __init__(self, name: str, weight: Tensor, gradient: Tensor, count: int, generator: torch.Generator) -> None:
        costs = (gradient.norm(dim=1).cpu().double() * weight.detach().norm(dim=1).cpu()).square()
        if not costs.isfinite().all():
            raise RunError(f"{name} or its gradient is NaN or infinite on the calibration text. Check the model.")
        rows, stands_for = torch.arange(len(weight)), torch.ones(len(weight))
        if len(weight) > count:
            chances = costs + (costs.mean() or 1)  # half of the draws are even
            chances /= chances.sum()
            rows, times = torch.multinomial(chances, count, True, generator=generator).unique(return_counts=True)
            stands_for = (times / (count * chances[rows])).float()
        self.name, self._rows, self._stands_for = name, rows.to(weight.device), stands_for.to(weight.device)
        self.weight, self._gradients = weight.detach()[self._rows], [gradient[self._rows]]

    def add(self, gradient: Tensor) -> None:
        self._gradients.append(gradient[self._rows])

    def losses(self, rounded: Mapping[str, Tensor], hessian: Tensor | None) -> dict[str, float]:
        """The whole matrix's KL divergence in each format, summed over the judging tokens.

        What the gradients give for one format is noisy. So all formats together set the level, and a smooth measure
        of each one's error sets their ratios.
        """
        gradients, measured, smooth = torch.stack(self._gradients), [], []
        squares = gradients.square().sum(0)
        for errors in (values - self.weight for values in rounded.values()):
            measured.append((gradients * errors).sum(-1).square().sum(0) @ self._stands_for / 2)
            hessian_products = errors * squares if hessian is None else errors @ hessian * squares.sum(1, keepdim=True)
            smooth.append((hessian_products * errors).sum(1) @ self._stands_for)
        noisy, even = torch.stack([*measured, *smooth]).cpu().double().chunk(2)
        level = (noisy / even).nanmean().nan_to_num(0, 0)
        return dict(zip(rounded, (level * even).tolist(), strict=True))


def measure_losses(
    source: ModelSource,
    candidates: Mapping[str, Sequence[str]],
    windows: Tensor,
    by_gptq: bool,
    device: torch.device,
    seed: int,
) -> Losses:
    """What each matrix loses in each of its `candidates`. Experts are judged as rounded to nearest."""
    judging, fitting = _divided(windows)
    generator, losses = (
        torch.Generator().manual_seed(seed),
        {name: dict.fromkeys(formats, 0.0) for name, formats in candidates.items()},
    )
    model = LayerwiseGradients(source, torch.cat([judging, fitting]) if by_gptq else judging, len(judging), device)

    def judge(samples: list[Sample], hessian: Tensor | None) -> None:
        if not (samples := [sample for sample in samples if len(candidates[sample.name]) > 1]):
            return
        # No token count: these few tokens stand in for the many that the real rounding will see.
        compensation = None if hessian is None else Compensation(hessian)
        for sample, rounded in zip(samples, _rounded(samples, candidates, compensation), strict=True):
            for format, loss in sample.losses(rounded, compensation.hessian if compensation else None).items():
                losses[sample.name][format] += loss / judging.numel()

    progress = tqdm(desc="Choosing formats", total=2 * len(model), unit="layer", leave=False, mininterval=5)
    with progress:
        for index in range(len(model)):
            with model.layer(index), CloseProducts():
                model.advance(index)
            progress.update()
        states = model.finish()
        head = Sample(model.head, *model.through_head(states, generator), _ROWS_OUTSIDE, generator)
        head_hessian = hessian_of(states[judging.numel() :].split(windows.shape[1])) if by_gptq else None
        for index in reversed(range(len(model))):
            for samples, hessian in _through_layer(source, model, index, by_gptq, generator):
                judge(samples, hessian)
            progress.update()
    outside = [Sample(name, *pair, _ROWS_OUTSIDE, generator) for name, pair in model.outside().items()]
    judge([head, *(sample for sample in outside if sample.name == head.name)], head_hessian)  # a tied one counts twice
    for sample in outside:
        judge([] if sample.name == head.name else [sample], None)
    return losses


def _divided(windows: Tensor) -> tuple[Tensor, Tensor]:
    """Windows to judge on and others to fit on, from all over the text. A single one must serve for both."""
    length = windows.shape[1]
    judging, fitting = -(-JUDGING_TOKENS // length), -(-FITTING_TOKENS // length)
    even, odd = windows[::2], windows[1::2] if len(windows) > 1 else windows
    return even[:: max(1, len(even) // judging)][:judging], odd[:: max(1, len(odd) // fitting)][:fitting]


def _through_layer(
    source: ModelSource, model: LayerwiseGradients, index: int, by_gptq: bool, generator: torch.Generator
) -> Iterator[tuple[list[Sample], Tensor | None]]:
    """Samples of a layer's matrices, in groups that share the Hessian that comes with them."""
    layout, samples = source.layout, dict[str, Sample]()
    with model.layer(index) as modules:
        weights: dict[str, Tensor] = {
            name: weight
            for prefix, module in modules.items()
            for name, weight in module.named_parameters(prefix, recurse=False)
            if layout.is_quantizable(name)
        }
        for window in range(model.traced):
            with CloseProducts():
                gradients = model.through_layer(index, window, list(weights.values()))
            for name, weight in weights.items():
                gradient = layout.by_output(name, gradients.pop(0))
                if window == 0:
                    samples[name] = Sample(name, layout.by_output(name, weight), gradient, _ROWS, generator)
                else:
                    samples[name].add(gradient)
        linear: dict[str, nn.Module] = {
            name: modules[name.rpartition(".")[0]] for name in weights if weights[name].ndim == 2
        }
        inputs = Inputs(linear if by_gptq else {})
        with CloseProducts():
            model.replay(index)
    for sharing, hessian in inputs.groups():
        yield [samples.pop(name) for name in sharing], hessian
    yield from (([sample], None) for sample in samples.values())


def _rounded(
    samples: list[Sample], candidates: Mapping[str, Sequence[str]], compensation: Compensation | None
) -> list[dict[str, Tensor]]:
    """Each sample's values in each of its formats. They are rounded as one matrix, since GPTQ pays by the column."""
    results: list[dict[str, Tensor]] = [{} for _ in samples]
    weight = torch.cat([sample.weight for sample in samples])
    for format in dict.fromkeys(format for sample in samples for format in candidates[sample.name]):
        blocks = compensation.round(weight, format) if compensation else quantize(weight, format)
        parts = dequantize(blocks).split([len(sample.weight) for sample in samples])
        for sample, result, values in zip(samples, results, parts, strict=True):
            if format in candidates[sample.name]:
                result[format] = values
    return results
