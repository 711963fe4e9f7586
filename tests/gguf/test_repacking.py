"""Random blocks of each type, against the gguf package's decoding of them."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lowprec.gguf.repacking import REPACKED, held_as, repack
from lowprec.quant import Blocks, dequantize

FP16_FACTORS = {"q2_k": (80, 82), "q3_k": (108,), "tq1_0": (52,), "tq2_0": (64,)}  # the rest begin with theirs


def random_blocks(name, rng):
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]][1]
    blocks = rng.integers(0, 256, (6, size), dtype=np.uint8)
    factors = rng.uniform(5e-4, 2e-2, (6, 1)).astype(np.float16)
    if name == "mxfp4":
        blocks[:, 0] = rng.integers(110, 130, 6)
    elif name == "nvfp4":
        blocks[:, :4] = rng.integers(16, 80, (6, 4))
    elif name == "iq1_m":
        nibbles = (factors.view(np.uint16) >> np.array([0, 4, 8, 12])) & 15
        blocks[:, 49::2] = (blocks[:, 49::2] & 15) | (nibbles << 4)
    else:
        for start in FP16_FACTORS.get(name, (0,)):
            blocks[:, start : start + 2] = factors.view(np.uint8)
    return blocks.reshape(3, -1)


@pytest.mark.parametrize("name", REPACKED)
@settings(max_examples=5)
@given(st.integers(0, 2**32))
def test_the_values_are_kept(name, seed):
    data, type = random_blocks(name, np.random.default_rng(seed)), gguf.GGMLQuantizationType[name.upper()]
    expected = torch.from_numpy(gguf.dequantize(data, type)).unflatten(1, (-1, 32))
    held = dequantize(Blocks(held_as(name), repack(data, type))).unflatten(1, (-1, 32))
    if held_as(name) == "q8_0":
        assert ((held - expected).abs() <= expected.abs().amax(-1, keepdim=True) / 220).all()
    else:
        assert torch.equal(held, expected)
