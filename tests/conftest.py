import pytest
from hypothesis import HealthCheck, settings

from lowprec.kernels import dispatch, matmul
from tests.kernels import foreign

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def use_kernels(monkeypatch, request):
    """A function that switches this process to a kernel set, native or foreign, until the test ends."""

    def forget():
        for cached in (dispatch.active_library, matmul.onednn_is_faster, matmul.exact_requested):
            cached.cache_clear()

    def use(name):
        if name in foreign.BUILDS:
            library = foreign.load(name, request.config.cache.mkdir("kernels"))
            monkeypatch.setattr(dispatch, "_forced", lambda _: library)
        monkeypatch.setenv("LOWPREC_ISA", name)
        forget()

    yield use
    forget()


@pytest.fixture(params=["reference", *dispatch.available_isas(), *foreign.BUILDS])
def kernels(request, use_kernels):
    """Run the test on every kernel set: this CPU's, and the others under emulation."""
    use_kernels(request.param)
    return request.param
