import pytest
import torch

from lowprec.compression import QuantizerConfig, calibration_windows, compare, measuring_windows, quantized_weights
from lowprec.data import DatasetConfig
from lowprec.models import load_model, open_model
from lowprec.models.gguf import write_gguf
from tests import llama_cpp, tiny_models

CPU = torch.device("cpu")


def windows(count, seed):
    return torch.randint(300, (count, 48), generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("arch", tiny_models.ARCHITECTURES)
def test_streamed_figures_equal_those_of_whole_models(arch, tmp_path):
    original = open_model(tiny_models.build(arch, tmp_path / "model", vocab_size=5000))  # several slices
    quantized = open_model(llama_cpp.export(tmp_path / "model", tmp_path / "model.gguf", "q4_0"))
    ids = windows(3, 0)
    ours, theirs = (
        load_model(s, CPU, torch.float32)(ids).logits.double().log_softmax(-1) for s in (original, quantized)
    )
    report = compare(original, quantized, ids, CPU)
    assert report["kl_divergence"] == pytest.approx((ours.exp() * (ours - theirs)).sum(-1).mean().item(), rel=1e-3)
    assert report["top1_agreement"] == (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item()


@pytest.mark.parametrize("arch", ["llama", "gemma3", "phi3", "gpt2"])
def test_gptq_loses_less_than_rtn_on_text_that_it_never_saw(arch, tmp_path):
    source, lost = open_model(tiny_models.build(arch, tmp_path / "model")), {}
    for method in ("rtn", "gptq"):
        weights = quantized_weights(source, QuantizerConfig("q4_0", method), windows(24, 0), CPU, torch.float32)
        write_gguf(path := tmp_path / f"{method}.gguf", source, weights, "q4_0")
        lost[method] = compare(source, open_model(path), windows(12, 1), CPU)["kl_divergence"]
    assert lost["gptq"] < 0.9 * lost["rtn"]


def test_windows_fit_the_context_start_with_bos_and_lose_no_token(tmp_path):
    source = open_model(tiny_models.build("llama", tmp_path, max_position_embeddings=40))
    (text := tmp_path / "text.txt").write_text("what is this, and how is that? " * 40)
    for ids in (calibration_windows(source, DatasetConfig(str(text))), measuring_windows(source, None)):
        assert ids.shape[1] == 40 and (ids[:, 0] == source.tokenizer.bos_token_id).all()
    assert "paddles in the upper gates. Water runs in under" in source.tokenizer.decode(ids[:, 1:].flatten())


def test_calibrating_on_chat_does_not_give_a_base_model_a_template(tmp_path):
    source = open_model(tiny_models.build("gpt2", tmp_path))
    source.tokenizer.chat_template = None
    assert calibration_windows(source, DatasetConfig("sample")).numel() > 1000
    assert source.tokenizer.chat_template is None
