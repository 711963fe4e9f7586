import collections
import gc

import pytest
from hypothesis import HealthCheck, settings

from lowprec.kernels import dispatch, matmul
from lowprec.training import samples
from tests.kernels import foreign

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    begun = set()
    for item in items:
        if item.get_closest_marker("sweep"):
            if item.function in begun:
                item.add_marker(pytest.mark.slow)
            begun.add(item.function)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and transformers again


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    """A tiny model never ends an answer, so the report's samples would take most of a small run's time."""
    monkeypatch.setattr(samples, "_NEW_TOKENS", 6)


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


FOREIGN = [pytest.param(name, marks=pytest.mark.slow) for name in foreign.BUILDS]  # each takes a minute to build


@pytest.fixture(params=["reference", *dispatch.available_isas(), *FOREIGN])
def kernels(request, use_kernels):
    """Run the test on every kernel set: this CPU's, and the others under emulation."""
    use_kernels(request.param)
    return request.param


def pytest_terminal_summary(terminalreporter, config):
    """A line for each reason to skip, in place of one for each test."""
    reports = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(report.longrepr[2].removeprefix("Skipped: ") for report in reports)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"Skipped {count}: {reason}")
    if config.option.markexpr == "not slow":
        terminalreporter.write_line("Left out: sweeps, other CPUs, several processes and real models (make test-slow)")
