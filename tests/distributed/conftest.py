import multiprocessing

import pytest

from tests.distributed.ranks import Ranks
from tests.training.conftest import data, finetune, models  # noqa: F401


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """A function from a size to a group of that many ranks."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs a fork server")
    groups = {}

    def group(size):
        if size in groups and not groups[size].alive:
            groups.pop(size).close()
        if size not in groups:
            groups[size] = Ranks(size, tmp_path_factory.mktemp("ranks"))
        return groups[size]

    yield group
    for each in groups.values():
        each.close()
