"""The stand-in notices each kind of mistake that is planted in lowprec."""

import pytest
import torch

import lowprec
from lowprec.cli import device_check, main
from lowprec.compression import quality
from lowprec.decoding.backends.cuda_graph import CudaGraphBackend
from lowprec.kernels import attention, layers
from lowprec.models import open_model
from lowprec.trainable.blueprint import Blueprint
from tests.gpu import stand_in


@pytest.fixture
def refused():
    """A function that gives what the stand-in has refused, and excuses that."""

    def taken():
        messages = " ".join(map(str, stand_in.state.refusals))
        stand_in.state.refusals.clear()
        return messages

    return taken


def test_it_refuses_a_tensor_that_was_left_on_the_cpu_even_within_a_trial(card, models, monkeypatch, refused):
    monkeypatch.setattr(attention.Visibility, "spans_on", lambda visible, device: visible.spans)
    Blueprint(open_model(models("gemma2"))).build(card, torch.float32)
    assert "same device" in refused()


def test_it_refuses_a_read_while_a_graph_is_recorded(card, models, monkeypatch, refused):
    run = CudaGraphBackend._run
    monkeypatch.setattr(
        CudaGraphBackend, "_run", lambda self, ids, *rest: run(self, ids * (ids.min().item() >= 0), *rest)
    )
    with pytest.raises(RuntimeError, match="capturing"):
        lowprec.run("generate", None, [f"model={models('llama')}", f"device={card}", "min_new_tokens=3"])
    assert refused()


def test_a_mac_refuses_a_copy_into_float64(mac, models, monkeypatch, refused):
    source, summarize = open_model(models("llama")), quality._summarize
    monkeypatch.setattr(
        quality, "_summarize", lambda *both: [torch.empty(8).double().copy_(x) for x in summarize(*both)]
    )
    with pytest.raises(TypeError, match="float64"):
        quality.compare(source, source, torch.arange(8)[None], mac)
    assert refused()


def test_the_doctor_names_a_wrong_kernel_and_one_that_raises_and_goes_on(card, monkeypatch, capsys):
    gated, rotary = layers.gated, layers.rotary
    monkeypatch.setattr(layers, "gated", lambda gate, *rest: gated(gate, *rest) * (1 if gate.is_cpu else 1.02))
    monkeypatch.setattr(layers, "rotary", lambda x, *rest: rotary(x.cpu(), *rest))
    probes = {name: device_check.PROBES[name] for name in ("gated activation", "rotary", "norm")}
    monkeypatch.setattr(device_check, "PROBES", probes)
    assert main(["doctor", "--check"]) == 1
    lines = capsys.readouterr().out.splitlines()[-3:]
    assert ["FAILED" in line for line in lines] == [True, True, False] and "one dtype and device" in lines[1]


def test_whole_models_pass_the_doctors_check_with_triton(card, triton, tmp_path):
    for name in ("a QLoRA step", "decoding in 16 bits"):
        bench = device_check.Bench(card, torch.float16, torch.float16, tmp_path)
        assert (verdict := device_check._verdict(device_check.PROBES[name], bench)).startswith("ok"), verdict


def test_a_run_sets_the_card_up_and_puts_the_settings_back(card, finetune, monkeypatch):
    def settings():
        cuda = torch.backends.cuda
        sums = (cuda.matmul.allow_fp16_reduced_precision_reduction, cuda.matmul.allow_bf16_reduced_precision_reduction)
        return *sums, cuda.cudnn_sdp_enabled(), *stand_in.state.current[-1:]

    seen, loss = set(), layers.cross_entropy
    monkeypatch.setattr("lowprec.nn.loss.cross_entropy", lambda *given: seen.add(settings()) or loss(*given))
    finetune("run", f"device={card}", "max_steps=1")
    assert seen == {(False, False, False, card)} and settings() == (True, True, True)
