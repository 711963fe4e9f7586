"""Layers that share an input as one product, and the residual adds inside the norm, against float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

import lowprec
from lowprec.kernels import dispatch, matmul
from lowprec.kernels.blocks import decode
from lowprec.kernels.cpu.library import Library
from lowprec.nn import residual
from lowprec.nn.int8 import Int8, PanelCache
from lowprec.nn.joint import Projection, can_join, project_jointly
from lowprec.nn.matrix import Matrix
from lowprec.patching.patch import patch_of
from lowprec.quant import quantize
from tests import tiny_models
from tests.numbers import assert_rounded_once, error, randn

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def on_our_matmul(monkeypatch):
    monkeypatch.setattr(matmul, "onednn_has_bf16", lambda: False)
    matmul.onednn_is_faster.cache_clear()
    yield
    matmul.onednn_is_faster.cache_clear()


def results(rows, depth, widths, rank=0, format=None, int8=None, dtype=BF16):
    """Ours and the exact ones: each output, and the gradient of everything that is trained."""
    torch.manual_seed(rows + depth)
    leaves = {}

    def trained(*shape):
        value = (torch.randn(shape) * 0.3).to(dtype).requires_grad_()
        leaves[value] = value.detach().double().requires_grad_()
        return value

    x, projections, exact = trained(1, rows, depth), [], []
    for width in widths:
        if rank:
            weight, bias, down, up = (
                *(torch.randn(s).to(dtype) for s in [(width, depth), width]),
                trained(rank, depth),
                trained(width, rank),
            )
            data = quantize(weight, format).data if format else weight
            values = decode(data, format, torch.float32) if format else weight
            projections.append(Projection(Matrix(data, format, int8=int8 or Int8()), bias, down, up, 1.5))
            exact.append(F.linear(leaves[x], values.double() + 1.5 * leaves[up] @ leaves[down], bias.double()))
        else:
            weight, bias = trained(width, depth), trained(width)
            projections.append(Projection(Matrix(weight, int8=int8 or Int8()), bias))
            exact.append(F.linear(leaves[x], leaves[weight], leaves[bias]))
    assert can_join(projections, x)
    ours, upstream = project_jointly(projections, x), [torch.randn(1, rows, width).to(dtype) for width in widths]
    return (
        [*ours, *torch.autograd.grad(ours, list(leaves), upstream)],
        [*exact, *torch.autograd.grad(exact, list(leaves.values()), [each.double() for each in upstream])],
    )


def largest_error(ours, exact):
    assert [each.shape for each in ours] == [each.shape for each in exact]
    return max(map(error, ours, exact))


@pytest.mark.parametrize(("rank", "format"), [(0, None), (8, None), (16, "q4_0")])
def test_every_kernel_set(kernels, rank, format):
    if kernels == "reference":
        pytest.skip("The reference path has each layer's own product")
    case = 70, 96, (224, 32, 64), rank, format
    assert largest_error(*results(*case)) < 0.3 * torch.finfo(BF16).eps
    in_int8, exact = results(*case, Int8(True, True))
    assert 5e-3 < largest_error(in_int8, exact) < 0.012
    if rank:
        assert all(map(torch.equal, results(*case, Int8(True, True, PanelCache()))[0], in_int8))


@given(
    st.integers(5, 210),
    st.integers(8, 230),
    st.lists(st.sampled_from([32, 64, 160, 224]), min_size=1, max_size=3),
    st.sampled_from([0, 8, 32]),
)
def test_any_shape_rounds_once(rows, depth, widths, rank):
    assert (
        largest_error(*results(rows, depth, widths, rank, dtype=torch.float16)) < 0.3 * torch.finfo(torch.float16).eps
    )


def test_a_small_result_is_accurate_beside_a_large_one():
    """Large channels meet small weights in the second layer, whose error the first one's size must not hide."""
    x, loud, quiet = randn(64, 384), randn(96, 384, seed=1) * 1000, randn(32, 384, seed=2)
    x[:, ::192] *= 1000
    quiet[:, ::192] /= 1000
    x, loud, quiet = (each.to(BF16) for each in (x, loud, quiet))
    _, ours = project_jointly([Projection(Matrix(loud), None), Projection(Matrix(quiet), None)], x)
    assert_rounded_once(ours, x.double() @ quiet.double().T)


def test_a_gradient_of_the_gradient():
    x, weights = randn(9, 32, dtype=BF16), [randn(32, 32, dtype=BF16, seed=seed) for seed in (1, 2)]

    def second(project, *tensors):
        x, *weights = (each.requires_grad_() for each in tensors)
        slopes = torch.autograd.grad(
            sum(y.square().sum() for y in project(x, weights)), [x, *weights], create_graph=True
        )
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), [x, *weights])

    exact = second(lambda x, weights: [x @ w.T for w in weights], *(each.double() for each in (x, *weights)))
    ours = second(lambda x, weights: project_jointly([Projection(Matrix(w), None) for w in weights], x), x, *weights)
    assert largest_error(ours, exact) < 0.02


def test_packed_weights_follow_a_change():
    x, weight, int8 = randn(9, 64, dtype=BF16), randn(32, 64, dtype=BF16), Int8(True, True, PanelCache())
    (before,) = project_jointly([Projection(Matrix(weight, int8=int8), None)], x)
    (after,) = project_jointly([Projection(Matrix(weight.mul_(2), int8=int8), None)], x)
    assert torch.equal(after, 2 * before)


@pytest.mark.parametrize("has_branch", [False, True])
def test_add_and_norm(kernels, has_branch):
    tensors = [randn(*shape, dtype=BF16, seed=n) for n, shape in enumerate([(70, 45), (70, 45), (45,)])]
    upstream = [randn(70, 45, dtype=BF16, seed=seed) for seed in (7, 8)]

    def run(function, dtype):
        x, branch, weight = (each.to(dtype).detach().requires_grad_() for each in tensors)
        outputs = function(x, branch if has_branch else None, weight)
        wanted = [x, branch, weight] if has_branch else [x, weight]
        return [*outputs, *torch.autograd.grad(outputs, wanted, [each.to(dtype) for each in upstream])]

    def plain(x, branch, weight):
        total = x + (0 if branch is None else branch)
        return total, F.rms_norm(total, (45,), 1 + weight, 0.01)

    ours = run(lambda *given: residual.add_and_norm(*given, 0.01, 1.0), BF16)
    assert largest_error(ours, run(plain, torch.float64)) < 0.4 * torch.finfo(BF16).eps


def accelerated(arch, folder):
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_models.build(arch, folder, num_key_value_heads=4), dtype=torch.float32
    )
    return stock, lowprec.accelerate(copy.deepcopy(stock), torch.float16)


IDS = torch.arange(5, 45)[None]


def test_a_stock_layer_makes_two_joint_products_and_no_add_in_its_backward_pass(tmp_path, monkeypatch):
    _, model = accelerated("llama", tmp_path)
    dispatch.active_library()
    calls, call = [], Library.call
    monkeypatch.setattr(Library, "call", lambda *arguments: calls.append(arguments[1]) or call(*arguments))
    loss = model(IDS, labels=IDS).loss
    with torch.profiler.profile() as profile:
        loss.backward()
    for name in ("joint_matmul", "joint_input_gradient", "joint_weight_gradient"):
        assert calls.count(name) == 2 * len(model.model.layers)
    assert sum(event.name in ("aten::add", "aten::add_") for event in profile.events()) <= 2  # of the embedding


@pytest.mark.parametrize("path", ["self_attn.k_proj", "mlp.up_proj", "post_attention_layernorm"])
def test_a_hook_on_a_fused_part_still_acts(tmp_path, path):
    stock, model = accelerated("llama", tmp_path)
    unhooked = stock(IDS).logits
    for each in (stock, model):
        each.model.layers[0].get_submodule(path).register_forward_pre_hook(lambda _, inputs: (-3 * inputs[0],))
    assert error(model(IDS).logits, stock(IDS).logits) < 0.01 < error(unhooked, stock(IDS).logits)


class Gated(torch.nn.Module):
    """The usual layer, with a learned factor that begins at 1."""

    def __init__(self, layer):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.ones(()))
        self._modules.update(layer._modules)

    def forward(self, x, **keys):
        x = x + self.gate * self.self_attn(hidden_states=self.input_layernorm(x), **keys)[0]
        return x + self.mlp(self.post_attention_layernorm(x))


def test_a_layer_with_a_parameter_of_its_own_stays_stock(tmp_path):
    stock, _ = accelerated("llama", tmp_path)
    stock.model.layers[0] = Gated(stock.model.layers[0])
    lowprec.accelerate(stock, torch.float16)(IDS, labels=IDS).loss.backward()
    assert stock.model.layers[0].gate.grad


def test_a_global_hook_sees_every_linear_layer(tmp_path):
    (_, model), seen = accelerated("llama", tmp_path), set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        model(IDS)
    assert {module for module in model.modules() if isinstance(module, torch.nn.Linear)} <= seen


@pytest.mark.parametrize(("arch", "is_fused"), [("qwen3", True), ("granite", False), ("gemma2", False)])
def test_only_a_layer_that_adds_its_branches_as_they_are_is_fused(tmp_path, arch, is_fused):
    stock, model = accelerated(arch, tmp_path)
    assert (patch_of(model.model.layers[0]) is not None) == is_fused
    assert error(model(IDS).logits, stock(IDS).logits) < 0.01
