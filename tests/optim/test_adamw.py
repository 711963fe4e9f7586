import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import Parameter

from lowprec import RunError
from lowprec.kernels.adamw_state import expand_moment
from lowprec.optim import AdamW, LossScaler
from tests.numbers import DTYPES, HALVES, error, randn, threads

MODES = [("stochastic", None), ("stochastic", 8), ("stochastic", 32), ("kahan", None), ("kahan", 8), ("nearest", 8)]


def run(optimizer, steps, first=0):
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for step in range(first, first + steps):
        for p in parameters:  # a steady part and noise, exact in both 16-bit types
            p.grad = ((randn(*p.shape, seed=999) + randn(*p.shape, seed=step)) * 8).round().div(64).to(p.dtype)
        optimizer.step()
    return [p.detach().clone() for p in parameters]


@given(
    st.sampled_from([(), (0,), (1,), (37,), (5, 131)]), st.floats(0, 0.99), st.floats(0.5, 0.9999), st.floats(0, 0.5)
)
def test_fp32_follows_torch_in_float64(kernels, shape, beta1, beta2, decay):
    settings = {"lr": 0.01, "betas": (beta1, beta2), "eps": 1e-3, "weight_decay": decay}
    (ours,) = run(AdamW([Parameter(randn(*shape))], **settings), 4)
    (exact,) = run(torch.optim.AdamW([Parameter(randn(*shape).double())], **settings), 4)
    torch.testing.assert_close(ours.double(), exact, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("rounding", "bits"), MODES)
def test_16_bit_weights_follow_float64(kernels, dtype, rounding, bits):
    start = (randn(9, 300) / 50).to(dtype)
    (ours,) = run(AdamW([Parameter(start.clone())], 1e-3, rounding=rounding, state_bits=bits, seed=0), 30)
    (exact,) = run(torch.optim.AdamW([Parameter(start.double())], 1e-3), 30)
    assert error(ours.double() - start.double(), exact - start.double()) < (0.035 if bits == 8 else 0.02)


@pytest.mark.parametrize(("rounding", "bits", "mean"), [(*mode, 0.99) for mode in MODES[:5]] + [("nearest", None, 1.0)])
def test_updates_below_half_a_step_are_kept(rounding, bits, mean):
    weight = Parameter(torch.ones(100, 100, dtype=torch.bfloat16))
    optimizer = AdamW([weight], 1e-5, weight_decay=0, rounding=rounding, state_bits=bits, seed=1)
    weight.grad = torch.ones_like(weight)
    for _ in range(1000):
        optimizer.step()
    assert float(weight.detach().double().mean()) == pytest.approx(mean, abs=3e-4)


def test_kahan_moves_the_weights_at_once_and_never_lets_one_stray(kernels):
    weight = Parameter(torch.ones(100, 100, dtype=torch.bfloat16))
    optimizer = AdamW([weight], 1e-5, weight_decay=0, rounding="kahan", seed=1)
    weight.grad = torch.ones_like(weight)
    for _ in range(100):  # a quarter of the way to the next value
        optimizer.step()
    assert float(weight.detach().double().mean()) == pytest.approx(0.999, abs=1e-4)
    assert weight.unique().tolist() == [1 - 2**-8, 1]


@pytest.mark.parametrize("bits", [8, 16])
def test_weight_decay_and_the_second_moment_decay_in_expectation(bits):
    weight = Parameter(torch.ones(100, 128, dtype=torch.bfloat16))
    optimizer = AdamW([weight], 1e-9, weight_decay=1e4, state_bits=bits, seed=1)
    weight.grad = torch.linspace(0.5, 1, 128).expand(100, -1).bfloat16()
    expected = float(weight.grad.double().square().mean()) * 1e-3 * 0.999**699
    for _ in range(700):
        optimizer.step()
        weight.grad.zero_()
    state = optimizer.state[weight]
    second = expand_moment(state["exp_avg_sq"], state["exp_avg_sq_scale"]) if bits == 8 else state["exp_avg_sq"]
    assert float(second.double().mean()) == pytest.approx(expected, rel=0.01)
    assert float(weight.detach().double().mean()) == pytest.approx((1 - 1e-5) ** 700, abs=2e-4)


def test_8_bit_state_never_divides_a_small_gradient_by_eps_alone(kernels):
    weight = Parameter(torch.zeros(4, 128))
    optimizer = AdamW([weight], 1.0, eps=1e-30, weight_decay=0, state_bits=8, seed=0)
    for step in range(20):
        before, weight.grad = weight.detach().clone(), torch.logspace(-7, 0, 128).expand(4, -1) * (step % 3 == 0)
        optimizer.step()
        assert (weight - before).abs().max() < 5


@pytest.mark.parametrize(("rounding", "bits"), MODES[:2])
def test_noise_differs_by_tensor_and_seed_but_not_by_thread_count(rounding, bits):
    def trained(seed):
        twins = [Parameter(randn(300, 300, dtype=torch.bfloat16)) for _ in range(2)]
        return run(AdamW(twins, rounding=rounding, state_bits=bits, seed=seed), 2)

    with threads(1):
        first, second = trained(1)
    with threads(3):
        assert torch.equal(trained(1)[0], first)
    assert not torch.equal(first, second) and not torch.equal(trained(2)[0], first)
    torch.manual_seed(4)
    unseeded = trained(None)[0]
    torch.manual_seed(4)
    assert torch.equal(trained(None)[0], unseeded)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rounding", "bits"), MODES)
def test_state_dict_continues_exactly(dtype, rounding, bits):
    def parameters():
        return [Parameter(randn(*shape, dtype=dtype)) for shape in ((6, 200), (7,))]

    optimizer = AdamW(parameters(), rounding=rounding, state_bits=bits)
    halfway, file = run(optimizer, 3), io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    resumed = AdamW([Parameter(p) for p in halfway])
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert all(map(torch.equal, run(resumed, 3, first=3), run(optimizer, 3, first=3)))


@pytest.mark.parametrize(("bits", "tolerance"), [(None, 1e-6), (8, 3e-3)])
def test_torchs_state_dict_loads(bits, tolerance):
    theirs = torch.optim.AdamW([Parameter(randn(6, 200))], 0.02)
    ours = AdamW([Parameter(run(theirs, 3)[0])], state_bits=bits)
    ours.load_state_dict(theirs.state_dict())
    assert error(run(ours, 3, first=3)[0], run(theirs, 3, first=3)[0]) < tolerance
    with pytest.raises(ValueError, match="amsgrad"):
        ours.load_state_dict(torch.optim.AdamW([Parameter(randn(6, 200))], amsgrad=True).state_dict())


def test_groups_schedulers_closures_and_missing_gradients():
    def trained(kind):
        a, b, idle = Parameter(randn(5, 4).T), Parameter(randn(3)), Parameter(randn(2))
        optimizer = kind([{"params": [a]}, {"params": [b, idle], "lr": 0.1, "weight_decay": 0}])
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.1], total_steps=9)

        def closure():
            optimizer.zero_grad()
            (loss := a.square().sum() + b.sin().sum()).backward()
            return loss.detach()

        losses = [(optimizer.step(closure), scheduler.step())[0] for _ in range(5)]
        assert idle not in optimizer.state and len(copy.deepcopy(optimizer).state) == 2
        return [a, b, idle, *losses]

    torch.testing.assert_close(trained(AdamW), trained(torch.optim.AdamW))


def test_autograd_notices_a_step_between_forward_and_backward():
    weight = Parameter(randn(8, dtype=torch.bfloat16))
    loss = weight.square().sum()
    run(AdamW([weight]), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize(
    "bad", [{"lr": -1}, {"betas": (0.9, 1)}, {"rounding": "up"}, {"state_bits": 4}, {"eps": float("nan")}]
)
def test_bad_settings(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        AdamW([Parameter(randn(2))], **bad)


def test_loss_scaling_keeps_tiny_gradients_skips_overflows_and_grows():
    weight = Parameter(torch.zeros(8, dtype=torch.float16))
    optimizer, scaler = AdamW([weight], 0.1, eps=1e-12), LossScaler(2.0**12, growth_interval=2)

    def step(slope):
        optimizer.zero_grad()
        scaler.scale(weight.float().sum() * slope).backward()
        return scaler.step(optimizer)

    assert step(100.0) is None and not weight.any()
    assert (scaler.current_scale, scaler.skipped_steps) == (2.0**11, 1)
    assert step(2.0**-27) == pytest.approx(8**0.5 * 2.0**-27)  # below fp16's smallest value
    assert weight.tolist() == pytest.approx([-0.1] * 8, rel=0.01)
    saved, scaler = scaler.state_dict(), LossScaler(growth_interval=2)
    scaler.load_state_dict(saved)
    assert step(1.0) and (scaler.current_scale, scaler.skipped_steps) == (2.0**12, 1)
    with pytest.raises(RunError, match="every loss scale"):
        for _ in range(40):
            step(float("inf"))
