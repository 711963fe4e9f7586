import pytest
import torch

from lowprec.compression.quality import compare
from lowprec.compression.quantizer import QuantizerConfig, quantized_weights
from lowprec.compression.windows import calibration_windows, measuring_windows
from lowprec.data import DatasetConfig
from lowprec.export.files import write_gguf
from lowprec.formats import FORMATS
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.nn.loss import Head
from lowprec.nn.matrix import Matrix
from lowprec.nn.quantized import QuantizedLinear, RescaledLinear
from lowprec.quant import Blocks, dequantize, quantize
from tests import llama_cpp, tiny_models

CPU = torch.device("cpu")


def windows(count, seed):
    return torch.randint(300, (count, 48), generator=torch.Generator().manual_seed(seed))


@pytest.mark.sweep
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


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["llama", "gemma3", "phi3", "gpt2", "gemma4", "qwen3_5_moe"])
def test_gptq_loses_less_than_rtn_on_text_that_it_never_saw(arch, tmp_path):
    # Four random layers of experts magnify any error so much that the text drawn decides. Two hold each kind of layer.
    shallow = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    source, lost = open_model(tiny_models.build(arch, tmp_path / "model", **shallow if "moe" in arch else {})), {}
    for method in ("rtn", "gptq"):
        weights = quantized_weights(source, QuantizerConfig("q4_0", method), windows(24, 0), CPU, torch.float32)
        write_gguf(path := tmp_path / f"{method}.gguf", source, weights, "q4_0")
        lost[method] = compare(source, open_model(path), windows(12, 1), CPU)["kl_divergence"]
    assert lost["gptq"] < 0.9 * lost["rtn"]


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "format"), [("gemma2", "q4_0"), ("gpt2", "iq4_nl"), ("qwen3_moe", "q4_0")])
def test_distilling_moves_only_scales_and_loses_less_than_gptq(arch, format, tmp_path):
    source, lost, layers = open_model(tiny_models.build(arch, tmp_path / "model")), {}, {}
    for method in ("gptq", "distill"):
        settings = QuantizerConfig(format, method, 480 * 48)
        weights = dict(quantized_weights(source, settings, windows(480, 0), CPU, torch.bfloat16))
        write_gguf(path := tmp_path / f"{method}.gguf", source, weights.items(), format)
        lost[method] = compare(source, open_model(path), windows(24, 1), CPU)["kl_divergence"]
        layers[method] = torch.cat([w.data.view(-1, 18) for w in weights.values() if isinstance(w, Blocks)])
    assert lost["distill"] < 0.97 * lost["gptq"]
    assert torch.equal(layers["distill"][:, 2:], layers["gptq"][:, 2:])


@pytest.mark.parametrize("count", [1, 40])
def test_distilling_that_only_harms_leaves_the_blocks_of_gptq(count, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("lowprec.compression.distill.LR", 0.5)
    source = open_model(tiny_models.build("llama", tmp_path))
    text = torch.randint(300, (count, 512 // count + 1), generator=torch.Generator().manual_seed(0))
    gptq, distilled = (
        dict(quantized_weights(source, QuantizerConfig("q5_1", method, 512), text, CPU, torch.float32))
        for method in ("gptq", "distill")
    )
    assert all(torch.equal(distilled[name].data, weight.data) for name, weight in gptq.items())
    assert "did not improve on gptq" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_each_method_writes_q4_k_m_at_one_size_and_loses_less_than_the_last(tied, tmp_path):
    changes = tiny_models.WIDE | {"num_hidden_layers": 1, "tie_word_embeddings": tied}
    source, lost, sizes = open_model(tiny_models.build("llama", tmp_path / "model", **changes)), [], set()
    for method in ("rtn", "gptq", "distill"):
        settings = QuantizerConfig("q4_k_m", method, 160 * 48)
        weights = quantized_weights(source, settings, windows(160, 0), CPU, torch.float32)
        sizes.add(write_gguf(path := tmp_path / f"{method}.gguf", source, weights, "q4_k_m")["bytes"])
        lost.append(compare(source, open_model(path), windows(24, 1), CPU)["kl_divergence"])
    assert lost == sorted(lost, reverse=True) and len(sizes) == 1


@pytest.mark.parametrize("format", FORMATS)
def test_the_divergence_and_its_gradient_by_the_scales_equal_float64(format, kernels):
    generator = torch.Generator().manual_seed(0)
    x, weight, head, wanted = (torch.randn(rows, 256, generator=generator) for rows in (9, 256, 50, 9))
    head /= 2
    blocks = quantize(weight / 16, format)
    layer = RescaledLinear(QuantizedLinear(torch.nn.Parameter(blocks.data, False), None, format, False), x.dtype)
    capped = Head(Matrix(head), cap=5.0)
    (loss := capped.divergences(layer(x), lambda rows: capped.logits(wanted[rows])).sum()).backward()
    gain = torch.zeros(256, 256 // FORMATS[format].block, dtype=torch.float64, requires_grad=True)
    states = x.double() @ (dequantize(blocks).double() * gain.exp().repeat_interleave(FORMATS[format].block, 1)).T
    ours, theirs = ((h.double() @ head.double().T / 5).tanh().mul(5).log_softmax(-1) for h in (states, wanted))
    (exact := (theirs.exp() * (theirs - ours)).sum()).backward()
    assert loss.item() == pytest.approx(exact.item(), rel=1e-5)
    assert (layer.gain.grad - gain.grad).norm() < 1e-4 * gain.grad.norm()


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
