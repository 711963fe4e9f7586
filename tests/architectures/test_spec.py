import copy
import subprocess
import sys

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from lowprec.architectures.rotary import ORIGINAL_CONTEXT, SCALINGS
from lowprec.gguf.read import GgufModel
from lowprec.models import open_model
from tests import llama_cpp, tiny_models

ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL_CONTEXT: 64},
    {"rope_type": "yarn", "factor": 6.0, ORIGINAL_CONTEXT: 50},
    {"rope_type": "yarn", "factor": 6.0, "beta_fast": 4.0, "truncate": False, ORIGINAL_CONTEXT: 50},
    {"rope_type": "yarn", "factor": 6.0, "mscale": 1.0, "mscale_all_dim": 0.7, ORIGINAL_CONTEXT: 50},
    {"rope_type": "longrope", "short_factor": [1.1] * 16, "long_factor": [3.7] * 16, ORIGINAL_CONTEXT: 50},
]


@pytest.mark.parametrize("length", [50, 300])
@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_angles_have_the_bits_of_transformers(rope, length):
    assert {rope["rope_type"] for rope in ROPES} == SCALINGS.keys()
    rope = copy.deepcopy(rope) | {"rope_theta": 700.0}
    config = LlamaConfig(head_dim=32, max_position_embeddings=300, rope_parameters=dict(rope))
    cos, sin = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(length)[None])
    ours = SCALINGS[rope["rope_type"]](rope, 32, 300).angles(length, long=length > 50)
    assert torch.equal(ours, torch.cat([cos[0, :, :16], sin[0, :, :16]], -1))


@pytest.mark.parametrize("arch", tiny_models.ARCHITECTURES)
def test_a_file_gives_the_spec_of_its_config(arch, tmp_path):
    folder = tiny_models.build(arch, tmp_path / "model")
    file = GgufModel("file", llama_cpp.export(folder, tmp_path / "model.gguf"))
    assert file.family.spec(file.values) == open_model(folder).spec


def test_a_spec_needs_no_transformers():
    code = "import sys, lowprec.gguf.read; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
