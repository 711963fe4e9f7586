"""Small tools for comparing tensors with float64."""

import contextlib

import torch

HALVES = (torch.bfloat16, torch.float16)
DTYPES = (*HALVES, torch.float32)


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def error(ours, exact):
    """Relative RMS error."""
    return float((ours.detach().double() - exact.detach().double()).norm() / exact.detach().double().norm())


def assert_rounded_once(ours, exact, slack=1.05):
    """`ours` is no further from the float64 result than rounding that to its dtype would be."""
    assert ours.shape == exact.shape
    if exact.any():
        assert error(ours, exact) <= slack * error(exact.to(ours.dtype), exact) + 2e-6
    else:
        assert not ours.any()


def same_bits(a, b):
    """Equal in every bit, apart from NaN's payloads."""
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32}[a.element_size()]
    return a.dtype == b.dtype and bool(((a.view(integer) == b.view(integer)) | (a.isnan() & b.isnan())).all())


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
