import torch
from hypothesis import given
from hypothesis import strategies as st

from lowprec.kernels import memory

LIKE = torch.empty(0, dtype=torch.int32)


@given(st.lists(st.tuples(st.integers(1 << 14, 1 << 17), st.integers(0, 9)), min_size=1, max_size=40))
def test_live_tensors_never_overlap_and_freed_memory_joins_up_again(monkeypatch, steps):
    monkeypatch.setattr(memory, "_SEGMENT", 1 << 20)
    live = {}
    with memory.reusing():
        start = memory.empty(LIKE, (1 << 18,)).data_ptr()
        for number, (size, slot) in enumerate(steps):
            live[slot] = memory.empty(LIKE, (size,)).fill_(number)[1:], number  # a view keeps its memory
        assert all((tensor == number).all() and tensor.data_ptr() % 64 == 4 for tensor, number in live.values())
        live.clear()
        assert memory.empty(LIKE, (1 << 18,)).data_ptr() == start


def test_a_tensor_outlives_its_pool():
    with memory.reusing():
        kept = memory.empty(LIKE, (300, 300)).fill_(7)
    with memory.reusing():
        memory.empty(LIKE, (300, 300)).zero_()
    assert (kept == 7).all() and kept._base is None
