import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowprec import convert
from lowprec.kernels.convert import accumulate, convert_into, sum_squares
from lowprec.kernels.random import bits_like, make_key
from lowprec.kernels.rounding import round_to
from tests.numbers import DTYPES, HALVES, randn, same_bits, threads


def from_bits(*words):
    return torch.tensor(words).to(torch.int32).view(torch.float32)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def hard_floats():
    """Every bf16 and fp16 value, each with fp32 neighbours on and around both formats' ties."""
    tops = torch.cat([every_value(dtype).float().view(torch.int32) for dtype in HALVES])
    return (tops[:, None] + torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001]).int()).view(
        torch.float32
    )


def neighbours(x, dtype):
    """The values of `dtype` on each side of finite `x`, found by search."""
    grid = every_value(dtype).double()
    grid = grid[grid.isfinite()].unique()
    return grid[torch.searchsorted(grid, x.double(), right=True) - 1], grid[torch.searchsorted(grid, x.double())]


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(DTYPES, 2)))
def test_nearest_is_torchs(kernels, source, target):
    x = hard_floats() if source == torch.float32 else every_value(source)
    assert same_bits(convert(x, target), x.to(target))


@pytest.mark.parametrize("dtype", HALVES)
def test_other_roundings_pick_the_right_neighbour(kernels, dtype):
    x = hard_floats().flatten()
    inside = x.abs() <= torch.finfo(dtype).max
    below, above = neighbours(x[inside], dtype)
    away, random = (convert(x, dtype, rounding=rounding, seed=1) for rounding in ("nearest_away", "stochastic"))
    middle = (below + above) / 2
    assert torch.equal(
        away[inside].double(), torch.where((x[inside] > middle) | ((x[inside] == middle) & (middle > 0)), above, below)
    )
    assert ((random[inside] == below) | (random[inside] == above)).all()
    for result in (away, random):  # beyond the largest value, infinities and NaN
        assert same_bits(result[~inside], x[~inside].to(dtype))
        assert torch.equal(result[inside].signbit(), x[inside].signbit())
    assert same_bits(random, round_to(x, dtype, "stochastic", bits_like(x, make_key(1), 0)))


def test_ties_and_nan_payloads(kernels):
    x = from_bits(0x3F808000, 0x7FFFFFFF, 0x7F800001)
    away = convert(x, torch.bfloat16, rounding="nearest_away")
    assert (away.view(torch.int16)[0], convert(x, torch.bfloat16).view(torch.int16)[0]) == (0x3F81, 0x3F80)
    assert away[1:].isnan().all()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.bfloat16, 1.001),
        (torch.bfloat16, -3e-39),
        (torch.float16, -1.0001),
        (torch.float16, 1e-7),
        (torch.float16, 3e-10),
    ],
)
def test_stochastic_is_unbiased(kernels, dtype, value):
    x = torch.full((400_000,), value)
    below, above = neighbours(x[:1], dtype)
    deviation = float(((above - x[0].double()) * (x[0].double() - below) / len(x)).sqrt())
    assert abs(float(convert(x, dtype, rounding="stochastic", seed=3).double().mean()) - float(x[0])) < 4 * deviation


def test_random_bits_are_uncorrelated_across_keys_and_elements():
    x = torch.empty(200_000)
    keys = [make_key(*parts) for parts in itertools.product((0, 1), repeat=4)]
    draws = torch.stack(
        [bits_like(x, key, 0) for key in keys] + [bits_like(x, keys[0], lag) for lag in (1, 8, 576, 2**32)]
    )
    assert (torch.corrcoef(draws.double()) - torch.eye(len(draws))).abs().max() < 0.012


@pytest.mark.parametrize("offset", [5, 2**32 - 21, 2**40 + 3])
def test_a_shard_gets_the_bits_of_its_place_in_the_whole(kernels, offset):
    x, out = randn(100), torch.empty(100, dtype=torch.bfloat16)
    convert_into(out, x, "stochastic", make_key(7), offset)
    assert same_bits(out, round_to(x, out.dtype, "stochastic", bits_like(x, make_key(7), offset)))


def test_seed_step_and_threads():
    x = randn(200_000)

    def draw(**keys):
        return convert(x, torch.bfloat16, rounding="stochastic", **keys)

    with threads(1):
        first = draw(seed=1)
    with threads(3):
        assert torch.equal(first, draw(seed=1))
    assert not torch.equal(first, draw(seed=2)) and not torch.equal(first, draw(seed=1, step=1))
    torch.manual_seed(5)
    unseeded, following = draw(), draw()
    torch.manual_seed(5)
    assert torch.equal(unseeded, draw()) and not torch.equal(unseeded, following)


@given(st.lists(st.integers(0, 9), max_size=3), st.sampled_from(DTYPES), st.sampled_from(DTYPES))
def test_any_shape_and_strides(shape, source, target):
    x = randn(*shape, 2, dtype=source)[..., 0].permute(tuple(reversed(range(len(shape)))))
    out = torch.empty(*x.shape, 3, dtype=target)[..., 1]
    assert convert(x, target, rounding="stochastic", seed=0, out=out) is out
    assert torch.equal(out, convert(x.contiguous(), target, rounding="stochastic", seed=0))
    assert torch.equal(convert(x, target), x.to(target))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rounding": "up"}, "Unknown rounding"),
        ({"dtype": torch.int8}, "works on"),
        ({"out": torch.empty(3)}, "out must"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        convert(torch.ones(2), **{"dtype": torch.bfloat16} | arguments)


@pytest.mark.parametrize("dtype", HALVES)
def test_accumulating_keeps_contributions_below_the_last_place(kernels, dtype):
    total, small = torch.ones(4001, dtype=dtype), torch.full((4001,), 2.0**-13, dtype=dtype)
    for step in range(100):
        accumulate(total, small, make_key(0, step), 0)
    assert float(total.double().mean()) == pytest.approx(1 + 100 * 2.0**-13, abs=6e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sum_squares(kernels, dtype):
    x = randn(70_001, dtype=dtype) * 300
    assert float(sum_squares(x)) == pytest.approx(float(x.double().square().sum()), rel=1e-5)
    assert float(sum_squares(x[:0])) == 0
    x[-1] = float("nan")
    assert sum_squares(x).isnan()


def test_out_may_be_an_overlapping_view_of_the_same_numpy_array():
    memory = torch.arange(4096.0).numpy()
    x, out = torch.from_numpy(memory[:2048]), torch.from_numpy(memory[512:1536].view("float16"))
    assert torch.equal(convert(x, torch.float16, out=out), torch.arange(2048.0).half())
