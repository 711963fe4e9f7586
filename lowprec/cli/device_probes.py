"""Small computations that between them use every kernel. Each gives the same tensors on any device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.choosing import Chooser
from lowprec.decoding.request import Request
from lowprec.decoding.sampling import Sampling
from lowprec.export.files import write_gguf
from lowprec.formats import FORMATS
from lowprec.graph import Graph, gsddmm, gspmm, segment_mm
from lowprec.kernels.attention import Visibility
from lowprec.kernels.blocks import decode
from lowprec.kernels.convert import accumulate, convert
from lowprec.kernels.matmul import matmul
from lowprec.models import open_model
from lowprec.models.source import ModelSource
from lowprec.models.weights import read_weights
from lowprec.nn import fused
from lowprec.nn.functional import linear
from lowprec.nn.loss import Head
from lowprec.nn.matrix import Matrix
from lowprec.optim import AdamW
from lowprec.quant import dequantize, quantize
from lowprec.quant.gptq import gptq
from lowprec.sparse import rowwise_adagrad_
from lowprec.testing import tiny_model
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.predictions import Batch
from lowprec.trainable.transforms import LoraConfig
from lowprec.training.objectives.sft import Sft

_LENGTHS = (23, 5, 12)  # of the examples in a pass
_TOKENS, _WIDTH = sum(_LENGTHS), 96


@dataclass
class Bench:
    device: torch.device
    dtype: torch.dtype
    inputs: torch.dtype  # which holds every input exactly, so that both sides of a comparison start alike
    folder: Path

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def values(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(self.inputs).to(self.device, self.dtype)

    def indices(self, count: int, below: int) -> Tensor:
        return torch.randint(below, (count,), generator=self._generator).to(self.device)

    def with_gradients(self, function: Callable[..., Tensor], *shapes: tuple[int, ...]) -> list[Tensor]:
        inputs = [self.values(*shape).requires_grad_() for shape in shapes]
        out = function(*inputs)
        return [out, *torch.autograd.grad(out, inputs, self.values(*out.shape).to(out.dtype))]

    def model(self, format: str | None = None) -> ModelSource:
        folder = self.folder / "model"
        source = open_model(str(folder if folder.exists() else tiny_model(folder)))
        if format and not (path := self.folder / f"{format}.gguf").exists():
            write_gguf(path, source, read_weights(source), format)
        return open_model(str(path)) if format else source


def _conversion(bench: Bench) -> list[Tensor]:
    exact = bench.values(5000).float() + bench.values(5000).float() / 64
    results = [convert(exact, bench.dtype, rounding=each, seed=1) for each in ("nearest", "stochastic", "nearest_away")]
    accumulate(total := bench.values(5000), bench.values(5000, scale=0.01), 1, 0)
    return [*results, total]


def _adamw(bench: Bench) -> list[Tensor]:
    weights = [bench.values(20, 144, scale=0.05).requires_grad_() for _ in range(3)]
    settings: list[dict] = [{}, {"rounding": "kahan"}, {"state_bits": 8}]
    optimizer = AdamW([{"params": [each]} | own for each, own in zip(weights, settings, strict=True)], 0.05, seed=0)
    for weight in weights:
        weight.grad = bench.values(*weight.shape)
    optimizer.step()
    return [*weights, *(optimizer.state[each]["exp_avg_sq"] for each in weights[:2])]


def _products(bench: Bench) -> list[Tensor]:
    unrounded = matmul(bench.values(8, 2048), bench.values(24, 2048), None, None, torch.float32)
    return [unrounded, *bench.with_gradients(linear, (_TOKENS, 2048), (24, 2048))]


def _blocks(bench: Bench) -> list[Tensor]:
    results = []
    for format in FORMATS:
        data = quantize(bench.values(8, 256).cpu(), format).data.to(bench.device)
        results += [decode(data, format, bench.dtype), matmul(bench.values(1, 256), data, None, format)]
    return results


def _rounding(bench: Bench) -> list[Tensor]:
    """How much each way loses, since a value at a tie may take another code on another device."""
    weight, inputs = bench.values(32, 256).float(), bench.values(300, 256).float()
    rounded = [*(quantize(weight, format) for format in FORMATS), gptq(weight, inputs.T @ inputs, "q4_0")]
    return [((dequantize(blocks) - weight) @ inputs.T).norm() for blocks in rounded]


def _norm(bench: Bench) -> list[Tensor]:
    return bench.with_gradients(functools.partial(fused.rms_norm, eps=1e-6), (_TOKENS, _WIDTH), (_WIDTH,))


def _activations(bench: Bench) -> list[Tensor]:
    kinds = (functools.partial(fused.gated, gelu=gelu) for gelu in (False, True))
    return [each for kind in kinds for each in bench.with_gradients(kind, (_TOKENS, _WIDTH), (_TOKENS, _WIDTH))]


def _rotary(bench: Bench) -> list[Tensor]:
    cos, sin = bench.values(2, 1, _TOKENS, 64)
    return bench.with_gradients(lambda x: fused.rotary(x, cos, sin), (1, 2, _TOKENS, 64))


def _attention(bench: Bench) -> list[Tensor]:
    example = torch.arange(len(_LENGTHS)).repeat_interleave(torch.tensor(_LENGTHS))
    visible = Visibility.from_mask((example[:, None] == example).tril()[None])
    assert visible
    kinds = (functools.partial(fused.attention, visible=visible, scale=0.125, cap=cap) for cap in (0.0, 5.0))
    shapes = [(_TOKENS, heads, 64) for heads in (4, 2, 2)]
    return [each for kind in kinds for each in bench.with_gradients(kind, *shapes)]


def _loss(bench: Bench) -> list[Tensor]:
    labels, shapes = bench.indices(3, 9000), ((3, 32), (9000, 32))

    def loss(cap: float, hidden: Tensor, weight: Tensor) -> Tensor:
        return Head(Matrix(weight), scale=0.25, cap=cap).cross_entropies(hidden, labels)

    return [each for cap in (0.0, 5.0) for each in bench.with_gradients(functools.partial(loss, cap), *shapes)]


def _embedding_rows(bench: Bench) -> list[Tensor]:
    table, sums = bench.values(9, 32), torch.zeros(9, device=bench.device)
    lengths = torch.tensor([2, 3], device=bench.device)
    rowwise_adagrad_(table, sums, bench.values(2, 32), bench.indices(5, 9), lengths, lr=0.5, eps=1e-6)
    return [table, sums]


def _graphs(bench: Bench) -> list[Tensor]:
    graph, lengths = Graph(bench.indices(12, 5), bench.indices(12, 5), 5), torch.tensor([2, 3], device=bench.device)
    nodes, edges = bench.values(5, 32), bench.values(12, 32)
    messages = gspmm(graph, "mul", "sum", nodes, edges), gsddmm(graph, "dot", nodes, nodes)
    return [*messages, segment_mm(nodes, bench.values(2, 32, 8), lengths)]


def _training(lora: LoraConfig | None, bench: Bench) -> list[Tensor]:
    model = Blueprint(bench.model(), lora).build(bench.device, bench.dtype).train()
    examples = [(ids, ids) for ids in (bench.indices(length, 256) for length in _LENGTHS)]
    loss = model(Batch.pack(examples, bench.device), Sft().loss)
    loss.backward()
    trained = [parameter for parameter in model.parameters() if parameter.grad is not None]
    gradient = torch.cat([each.grad.flatten() for each in trained if each.grad is not None])
    AdamW(trained, 1e-3, seed=0).step()
    return [loss, gradient, model(Batch.pack(examples, bench.device), Sft().loss)]


def _decoding(format: str, bench: Bench) -> list[Tensor]:
    backend = load_for_decoding(bench.model(format), bench.device, bench.dtype)
    sequence, ids = backend.new(), bench.indices(10, 256).tolist()
    return [backend.logits({sequence: ids[:length]}) for length in (8, 9, 10)]


def _sampling(bench: Bench) -> list[Tensor]:
    ways = [Sampling(), Sampling(temperature=1.0), Sampling(temperature=0.7, top_k=40, top_p=0.9, min_p=0.01)]
    requests = [Request([1], way, torch.Generator().manual_seed(seed)) for seed, way in enumerate(ways * 2)]
    logits = bench.values(len(requests), 1000).float() + torch.linspace(0, 0.1, 1000).to(bench.device)  # with no ties
    return [torch.tensor(Chooser(1000, [], bench.dtype).choose(requests, logits), dtype=torch.float32)]


class Probe(NamedTuple):
    run: Callable[[Bench], list[Tensor]]
    roundings: int  # the error allowed, in half units of the dtype's last place; 0 demands the CPU's very bits


PROBES = {
    "conversion": Probe(_conversion, 0),
    "AdamW": Probe(_adamw, 16),  # its moments are bf16 whatever the dtype
    "products": Probe(_products, 1),
    "block formats": Probe(_blocks, 2),
    "norm": Probe(_norm, 1),
    "gated activation": Probe(_activations, 1),
    "rotary": Probe(_rotary, 1),
    "attention": Probe(_attention, 4),
    "loss": Probe(_loss, 4),
    "sampling": Probe(_sampling, 0),
    "rounding and GPTQ": Probe(_rounding, 16),
    "embedding rows": Probe(_embedding_rows, 4),
    "graphs": Probe(_graphs, 2),
    "a full training step": Probe(functools.partial(_training, None), 8),
    "a QLoRA step": Probe(functools.partial(_training, LoraConfig(base_format="q4_0")), 8),
    "decoding in 16 bits": Probe(functools.partial(_decoding, "f16"), 8),
    "decoding from blocks": Probe(functools.partial(_decoding, "q4_0"), 64),  # a CPU rounds activations to 8 bits
}
