import math
import types

import pytest
import torch

import lowprec
from lowprec.kernels import threads
from lowprec.kernels.matmul import matmul
from tests.numbers import threads as torch_threads


@pytest.fixture
def control_groups(tmp_path, monkeypatch):
    def make(membership, files):
        for name, text in {"own": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
        monkeypatch.setattr(threads, "_OWN_CGROUPS", tmp_path / "own")

    return make


@pytest.mark.parametrize(
    "membership, files, cores, count",
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf, 8),
        ("0::/", {"cpu.max": "50000 100000"}, 0.5, 1),
        ("0::/pod/app", {"pod/cpu.max": "280000 100000", "pod/app/cpu.max": "max 100000"}, 2.8, 3),
        # In a container the path is the host's, and only the top folder is there.
        (
            "4:memory:/a\n3:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
            2,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf, 8),
    ],
)
def test_a_quota_limits_the_threads(control_groups, membership, files, cores, count):
    control_groups(membership, files)
    with torch_threads(8):
        assert threads.quota() == cores
        with threads.thread_count(None):
            assert torch.get_num_threads() == count
        assert torch.get_num_threads() == 8


@pytest.fixture
def count_beside(monkeypatch):
    """The threads of a kernel's call on four cores, of which other processes have taken that many for a second."""

    def count(cores):
        monkeypatch.setattr(threads, "time", types.SimpleNamespace(monotonic=lambda: 1.0))
        monkeypatch.setattr(threads.load, "_last", threads._Reading(0.0, 0.0, 4))
        monkeypatch.setattr(threads._Reading, "now", lambda: threads._Reading(1.0, cores, 4))
        matmul(*torch.ones(2, 3, 3, dtype=torch.bfloat16))
        return torch.get_num_threads()

    monkeypatch.setattr(threads.load, "_room", math.inf)
    monkeypatch.setattr(threads.load, "_paused_at", -math.inf)
    with torch_threads(4):
        yield count


def test_the_threads_follow_the_load_down_and_up(count_beside):
    with threads.following_load():
        assert [count_beside(cores) for cores in (0.1, 0.7, 2, 4, 0, 1)] == [4, 3, 2, 1, 4, 3]
    assert count_beside(2) == 4


def test_the_load_of_a_long_pause_is_not_counted(count_beside, monkeypatch):
    count_beside(3)
    monkeypatch.setattr(threads.load, "_paused_at", 0.0)
    with threads.following_load():
        assert torch.get_num_threads() == 4


def test_the_threads_stay_for_torchs_products_and_when_the_user_chose_them(count_beside):
    with threads.following_load(on_our_kernels=False):
        assert count_beside(2) == 4
    with threads.thread_count(3), threads.following_load():
        assert count_beside(3) == 3


def test_a_count_that_cannot_be_is_refused():
    with pytest.raises(lowprec.ConfigError, match="threads must be from 1"):
        lowprec.run("generate", None, ["threads=0"])
