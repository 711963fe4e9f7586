import pytest
import torch

from tests.graph.backends import device  # noqa: F401
from tests.training.conftest import data, finetune, models  # noqa: F401


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    """A GPU if there is one. The CPU runs the same test, so that it cannot rot where there is none."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
