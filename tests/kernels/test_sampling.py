import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowprec.kernels.sampling import draw_token
from tests.numbers import randn


@given(
    st.sampled_from([1, 5, 256, 257, 1000]), st.sampled_from([1e-37, 0.5, 1.0, 30.0]), st.floats(0, 1, exclude_max=True)
)
def test_a_draw_lands_where_float64_puts_it(kernels, size, temperature, draw):
    logits = (3 * randn(size)).round()
    logits[1::3] = -math.inf
    place, weight, ahead = draw_token(logits, temperature, draw)
    chances = (logits.double() / temperature).softmax(0)
    assert chances[place] > 0 and chances[:place].sum() - 1e-6 <= draw <= chances[: place + 1].sum() + 1e-6
    order = chances.argsort(descending=True, stable=True).tolist()
    assert ahead == pytest.approx(float(chances[order[: order.index(place)]].sum()), abs=1e-5)
    assert weight == pytest.approx(float(chances[place] / chances.max()), rel=1e-4)
