"""What only Windows, or a machine that lacks something, would meet."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowprec import ConfigError, shell
from lowprec.cli import launch
from lowprec.config.common import command_line
from lowprec.kernels import dispatch, gpu
from lowprec.notices import notice_once

ROOT = Path(__file__).parents[1]


def after_cmd(line):
    """What cmd.exe passes on of `line`, which must hold nothing that it would act on."""
    passed, inside, characters = "", False, iter(line)
    for character in characters:
        if character == "^" and not inside:
            passed += next(characters)
            continue
        assert character not in "%!" and (inside or character not in "&|<>()")
        inside ^= character == '"'
        passed += character
    return passed


def as_one_argument(text):
    """By the rules of Microsoft's C runtime."""
    word, inside = "", False
    for slashes, character in re.findall(r"(\\*)([^\\]|$)", text):
        if character == '"':
            word += slashes[: len(slashes) // 2] + '"' * (len(slashes) % 2)
            inside ^= len(slashes) % 2 == 0
        else:
            assert inside or character != " "
            word += slashes + character
    return word


@given(st.text("a \\\"'%!^&|<>()=[]$é", max_size=12))
def test_a_printed_word_reaches_the_program_unchanged(word):
    assert shlex.split(shell.quoted(word)) == [word]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        assert as_one_argument(after_cmd(shell.quoted(word))) == word


def test_commands_for_windows_have_no_single_quotes(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    line = command_line("generate", r"model=C:\My runs\a", r"adapter=C:\b")
    assert line == r'tune run generate model="C:\My runs\a" adapter=C:\b'


def test_on_windows_torchrun_is_waited_for_and_gets_each_word_whole(monkeypatch, tmp_path):
    start = subprocess.Popen
    script = "import sys; sys.exit(7 if sys.argv[-1] == 'prompt=two words' else 1)"
    monkeypatch.setattr(subprocess, "Popen", lambda command: start([sys.executable, "-S", "-c", script, *command]))
    monkeypatch.setattr(launch.signal, "signal", lambda *_: None)
    monkeypatch.setattr(launch, "_ranks", lambda _: (1, 1))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="7"):
        launch.hand_over([], ["finetune", "prompt=two words"])


@pytest.mark.skipif(len(dispatch.available_isas()) < 2, reason="needs the compiled kernels")
def test_a_library_that_fails_to_load_steps_down_with_a_notice(monkeypatch, use_kernels, tmp_path, capsys):
    fastest, *others = dispatch.available_isas()
    (tmp_path / dispatch.library_name(fastest)).write_text("no library")
    for isa in others:
        (tmp_path / dispatch.library_name(isa)).symlink_to(dispatch.LIBRARIES / dispatch.library_name(isa))
    monkeypatch.setattr(dispatch, "LIBRARIES", tmp_path)
    use_kernels("")
    assert dispatch.active_library().name == others[0] and f"{fastest} kernels failed" in capsys.readouterr().err
    use_kernels(fastest)
    with pytest.raises(ConfigError, match="failed to load"):
        dispatch.active_library()


def test_triton_is_left_alone_without_pythons_headers(monkeypatch, tmp_path, capsys):
    pytest.importorskip("triton")
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(gpu.sysconfig, "get_path", lambda *_: str(tmp_path))
    notice_once.cache_clear()
    assert not gpu.installed.__wrapped__() and "Python's headers" in capsys.readouterr().err
    (tmp_path / "Python.h").touch()
    assert gpu.installed.__wrapped__()


def test_an_old_torch_refuses_to_shard_a_quantized_base(monkeypatch, tmp_path):
    from lowprec.cli.runner import prepare
    from lowprec.testing import tiny_model

    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0"))
    job = prepare("finetune", "qlora", [f"model={tiny_model(tmp_path)}", "device=cpu", "distributed.strategy=fsdp"])
    with launch.expecting_ranks(["--nproc_per_node=2"]), pytest.raises(ConfigError, match="before torch 2.12"):
        job.check()


def test_only_the_description_of_devices_asks_for_their_type():
    asking = re.compile(r"device\.type (==|!=|in|not in)|\.is_(cuda|mps)\b")
    sources = [*(ROOT / "lowprec").rglob("*.py"), *(ROOT / "recipes").glob("*.py")]
    assert [path.name for path in sources if asking.search(path.read_text(encoding="utf-8"))] == []
