"""Take GPTQ through a model, with one layer in memory at a time."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lowprec.compression.gptq.experts import RoutedInputs
from lowprec.compression.gptq.layerwise import Layerwise
from lowprec.formats.plan import only_blocks
from lowprec.kernels.close_products import CloseProducts
from lowprec.kernels.memory import reusing
from lowprec.models.memory import PROCESS_BYTES
from lowprec.models.source import ModelSource
from lowprec.models.weights import weight_reader
from lowprec.nn.experts import STACKS
from lowprec.quant import Blocks, dequantize
from lowprec.quant.gptq import Compensation, working_bytes
from lowprec.quant.hessian import Hessian

Rounded = Iterator[tuple[str, Blocks]]


def round_layers(source: ModelSource, formats: dict[str, str], calibration: Tensor, device: torch.device) -> Rounded:
    """The layers' matrices to which `formats` gives a block format, and the head if it has fewer than 8 bits."""
    model = Layerwise(source, calibration, device)
    for index in tqdm(range(len(model)), "Quantizing", unit="layer", leave=False, mininterval=5):
        yield from _gptq_layer(source, model, index, only_blocks(formats))
    if (format := only_blocks(formats).get(model.head, "q8_0")) != "q8_0":
        compensation = Compensation(hessian_of(model.finish().split(calibration.shape[1])), model.tokens)
        head = weight_reader(source)(model.head)
        yield model.head, compensation.round(dequantize(head) if isinstance(head, Blocks) else head, format)


def layer_bytes(source: ModelSource) -> int:
    """Of one layer in fp32."""
    embedding = max(math.prod(shape) for shape in source.layout.shapes.values())
    return 4 * (source.parameter_count - embedding) // len(source.size.layers)


def gptq_bytes(source: ModelSource, tokens: int, formats: dict[str, str]) -> int:
    """About what `round_layers` needs: the hidden states, and the most that one layer or the head takes."""
    needs = [4 * layer_bytes(source) + 32 * source.size.inner**2]  # its copies, the widest Hessian and its factors
    for name, format in only_blocks(formats).items():
        if format != "q8_0" and source.layout.matrices[name].at_an_end:
            size = math.prod(source.layout.shapes[name])
            needs.append(3 * size + working_bytes(size))  # as it is stored, and as blocks
    return PROCESS_BYTES + max(needs) + 4 * source.size.width * tokens


def hessian_of(windows: Sequence[Tensor]) -> Tensor:
    hessian = Hessian(windows[0])
    for inputs in windows[1:]:
        hessian.add(inputs)
    return hessian.total()


def _gptq_layer(source: ModelSource, model: Layerwise, index: int, formats: dict[str, str]) -> Rounded:
    with model.layer(index) as modules:
        matrices = {f"{name}.weight": module for name, module in modules.items() if f"{name}.weight" in formats}
        stacks = {
            name: {each: formats[f"{name}.{each}"] for each in STACKS if f"{name}.{each}" in formats}
            for name in modules
        }
        inputs, routed = Inputs(matrices), {name: RoutedInputs(modules[name]) for name in modules if stacks[name]}
        with CloseProducts(), reusing():
            model.advance(index)
        for name, experts in routed.items():
            yield from ((f"{name}.{stack}", blocks) for stack, blocks in experts.rounded(stacks[name]))
        for sharing, hessian in inputs.groups():
            compensation = Compensation(hessian, model.tokens)
            del hessian
            for format in dict.fromkeys(formats[name] for name in sharing):  # those of one format go as one matrix
                names = [name for name in sharing if formats[name] == format]
                weights = [source.layout.by_output(name, matrices[name].get_parameter("weight")) for name in names]
                blocks = compensation.round(torch.cat(weights).detach(), format)
                for name, data in zip(names, blocks.data.split([len(weight) for weight in weights]), strict=True):
                    yield name, Blocks(format, data)


class Inputs:
    """Sums XᵀX over the inputs of linear modules, once for those that share theirs, as Q, K and V do."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._names = {module: name for name, module in modules.items()}
        self._hooks = [module.register_forward_pre_hook(self._add) for module in modules.values()]
        self._hessians: dict[str, Hessian] = {}
        self._leaders: dict[str, str] = {}
        self._last: tuple[Tensor | None, str] = None, ""

    def _add(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        name = self._names[module]
        if args[0] is not self._last[0]:
            self._last = args[0], name
            if name in self._hessians:
                self._hessians[name].add(args[0].detach().flatten(0, -2))
            else:
                self._hessians[name] = Hessian(args[0].detach().flatten(0, -2))
        self._leaders[name] = self._last[1]

    def groups(self) -> Iterator[tuple[list[str], Tensor]]:
        for hook in self._hooks:
            hook.remove()
        for leader in list(self._hessians):
            yield [name for name, its in self._leaders.items() if its == leader], self._hessians.pop(leader).total()
