import platform
import shutil
import subprocess

import pytest
import torch

from lowprec import ConfigError, convert
from lowprec.kernels import attention, dispatch, kernel_set, layers
from lowprec.kernels.convert import accumulate, convert_into, sum_squares
from lowprec.kernels.cpu import build
from lowprec.kernels.cpu.selfcheck import agrees
from lowprec.kernels.matmul import matmul
from lowprec.notices import notice_once
from tests.numbers import randn

CPU = torch.device("cpu")
compiled = pytest.mark.skipif("portable" not in dispatch.available_isas(), reason="installed without a compiler")


@compiled
def test_the_fastest_set_is_chosen_and_each_can_be_forced(use_kernels):
    for name, expected in [("", dispatch.available_isas()[0]), ("Portable", "portable"), ("reference", "reference")]:
        use_kernels(name)
        assert kernel_set(CPU).startswith(expected)


@pytest.mark.parametrize(("name", "message"), [("avx2", "needs avx2.*this CPU lacks"), ("sse9", "not a kernel set")])
def test_forcing_a_set_that_cannot_run_is_an_error(use_kernels, monkeypatch, name, message):
    monkeypatch.setattr(dispatch, "cpu_features", frozenset)
    use_kernels(name)
    with pytest.raises(ConfigError, match=message):
        kernel_set(CPU)


def test_without_compiled_kernels_the_reference_runs_and_says_so(use_kernels, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(dispatch, "LIBRARIES", tmp_path)
    notice_once.cache_clear()
    use_kernels("")
    assert convert(torch.ones(3), torch.bfloat16).tolist() == [1, 1, 1]
    assert "without its compiled CPU kernels" in capsys.readouterr().err


@pytest.mark.skipif(len(dispatch.available_isas()) < 2, reason="needs a vector kernel set")
def test_a_set_that_fails_its_self_check_steps_down(use_kernels, monkeypatch, capsys):
    monkeypatch.setattr(dispatch, "agrees", lambda *_: False)
    notice_once.cache_clear()
    use_kernels("")
    assert kernel_set(CPU) == "portable"
    assert "disagree with the portable ones" in capsys.readouterr().err


@compiled
def test_the_self_check_passes_every_build_and_catches_a_wrong_one(kernels):
    portable = dispatch._load("portable")
    assert agrees(dispatch.active_library() or portable, portable)

    class Faulty:
        def call(self, function, *arguments):
            portable.call(function, *arguments)
            if function == "matmul":
                arguments[11][-1, -1] += 0.01

    assert not agrees(Faulty(), portable)


@compiled
@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs x86-64 and objdump")
def test_only_the_libraries_for_newer_cpus_use_their_registers():
    def code(isa):
        return subprocess.check_output(["objdump", "-d", dispatch.LIBRARIES / build.library_name(isa)], text=True)

    assert "%ymm" not in code("portable") and "%zmm" not in code("avx2") and "vpdpwssd" in code("avx512")


def test_ops_keep_to_their_schemas_and_fakes():
    x, heads = randn(6, 32, dtype=torch.bfloat16), randn(6, 2, 16, dtype=torch.bfloat16)
    seen = attention.Visibility.from_mask(torch.ones(1, 6, 6, dtype=torch.bool).tril())
    cases = [
        (matmul, (x, x, x[0, :6])),
        (convert_into, (x.half(), x, "stochastic", 1, 0)),
        (accumulate, (x.clone(), x, 1, 0)),
        (sum_squares, (x,)),
        (layers.rms_norm, (x, x[0], 1e-5)),
        (layers.rms_norm_backward, (x, x, x[0], 1e-5)),
        (layers.gated, (x, x, True)),
        (layers.gated_backward, (x, x, x, False)),
        (layers.rotary, (heads[None], heads[None, :, 0], heads[None, :, 1], False)),
        (layers.cross_entropy, (x.float(), torch.arange(6), 2.0, x.clone(), 1.0)),
    ]
    if dispatch.library_for(x):
        cases.append((attention.attention, (heads, heads, heads, seen.spans, seen.segments, 0.3, 0.0)))
        cases.append((attention.attention_backward, (heads, heads, heads, heads, seen.spans, seen.segments, 0.3, 0.0)))
    for op, arguments in cases:
        checked = torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(checked.values()) == {"SUCCESS"}
