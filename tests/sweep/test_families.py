"""The sweep's checks, on the families that are used most and on one of each kind that has gone wrong."""

import pytest

from tests.sweep.checks import CHECKS, Case

FAMILIES = [
    *("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "qwen4", "granitemoehybrid", "mistral3", "ministral3", "qwen3_vl"),
    *("qwen3_moe", "lfm2", "lfm2_moe", "mamba", "qwen4_exp_text", "zamba"),
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", FAMILIES)
def test_every_recipe_agrees_with_transformers(kind, tmp_path):
    case = Case(kind, tmp_path)
    for step in ("open", "measure_stock", *CHECKS):
        getattr(case, step)()
