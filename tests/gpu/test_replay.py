"""The GPU's decoder against transformers in fp32."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lowprec.decoding import backends
from lowprec.decoding.backends import as_backend, load_for_decoding
from lowprec.decoding.backends import cuda_graph as replay
from lowprec.decoding.decoder import Decoder
from lowprec.decoding.sampling import Sampling
from lowprec.kernels import gpu
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.models.memory import PROCESS_BYTES
from lowprec.precision.facts import DeviceFacts
from tests import tiny_models
from tests.decoding.test_cpu_backend import CPU, IDS, LLAMA3, LONGROPE, ORIGINAL, error, source_of


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], replay.capture
    monkeypatch.setattr(replay, "capture", lambda *arguments: made.append(record(*arguments)) or made[-1])
    monkeypatch.setattr(replay, "_CHUNK", 100)
    return made


def stepped(model, lengths):
    sequence = model.new()
    return torch.cat([model.logits({sequence: IDS[:length]}).cpu() for length in lengths])


@pytest.mark.parametrize("arch", tiny_models.ARCHITECTURES)
def test_one_recording_serves_every_position(arch, card, recordings, tmp_path):
    source = source_of(arch, tmp_path)
    if not replay.CudaGraphBackend.covers(source):  # then transformers runs it
        assert source.spec.is_recurrent or source.spec.has_experts or arch.startswith("gemma4")
        backend = as_backend(load_model(source, card, torch.float32))
        assert error(stepped(backend, range(14, 22)), source, IDS[:21]) < 1e-4 and backend.computed == 21
        return
    model = replay.CudaGraphBackend.load(source, card, torch.float32)
    logits = stepped(model, range(14, 22))
    assert error(logits, source, IDS[:21]) < 1e-4
    assert len(recordings) == 1 and model.computed == 21


def test_the_cache_keeps_its_contents_as_it_grows(card, recordings, tmp_path):
    source = source_of("qwen2", tmp_path)
    model = replay.CudaGraphBackend.load(source, card, torch.float32)
    logits = stepped(model, [5, *range(254, 260)])[1:]
    assert error(logits, source, IDS[:259]) < 1e-4
    assert len(recordings) == 2 and model.computed == 259


@pytest.mark.parametrize(("arch", "format"), [("llama", "q4_0"), ("gemma3", "iq4_nl"), ("gpt2", "q8_0")])
def test_a_gguf_decodes_straight_from_its_blocks(arch, format, card, triton, recordings, tmp_path):
    source = source_of(arch, tmp_path, format)
    model = replay.CudaGraphBackend.load(source, card, torch.float16)
    logits = stepped(model, range(20, 22))
    assert error(logits, source, IDS[:21]) < 0.01
    dense = [
        name for name, weight in model._model.named_parameters() if weight.ndim == 2 and weight.is_floating_point()
    ]
    assert dense == ["transformer.wpe.weight"] * (arch == "gpt2")


def test_a_decoded_token_takes_the_attention_kernel_in_every_layer(card, triton, recordings, tmp_path, monkeypatch):
    from lowprec.kernels.gpu import attention

    source, calls, attend = source_of("llama", tmp_path), [], attention.newest_attention
    monkeypatch.setattr(attention, "newest_attention", lambda *given: calls.append(1) or attend(*given))
    logits = stepped(replay.CudaGraphBackend.load(source, card, torch.float32), range(20, 22))
    assert error(logits, source, IDS[:21]) < 1e-4
    assert calls and len(calls) % len(source.size.layers) == 0


def test_a_llama_3_gguf_replays_with_its_rope_scaling(card, recordings, tmp_path):
    source = source_of("llama", tmp_path, "f16", rope_parameters=LLAMA3 | ORIGINAL)
    model = replay.CudaGraphBackend.load(source, card, torch.float32)
    logits = stepped(model, range(60, 64))
    assert error(logits, source, IDS[:63]) < 1e-4 and len(recordings) == 1


def test_rows_may_end_idle_rewind_and_resume_in_any_order(card, recordings, tmp_path):
    source = source_of("mistral", tmp_path)
    model, stock = replay.CudaGraphBackend.load(source, card, torch.float32), load_model(source, CPU, torch.float32)
    moves = st.dictionaries(st.integers(0, 2), st.sampled_from([1, 1, 1, 1, 0, -3, 7]), min_size=1)

    sequences = [model.new() for _ in range(3)]

    @given(st.lists(moves, max_size=5))
    def check(calls):
        rows = [IDS[:1], IDS[5:25], IDS[9:12]]
        for call in [{0: 0, 1: 0, 2: 0}, *calls]:
            for slot, change in call.items():
                rows[slot] = rows[slot][: max(1, len(rows[slot]) + change)] + IDS[slot : slot + max(change, 0)]
            with torch.no_grad():
                exact = torch.cat([stock(torch.tensor([rows[slot]])).logits[:, -1] for slot in call])
            torch.testing.assert_close(
                model.logits({sequences[slot]: rows[slot] for slot in call}).cpu(), exact, atol=1e-3, rtol=1e-3
            )

    check()


@pytest.mark.parametrize("changes", [{}, {"rope_parameters": LONGROPE} | ORIGINAL], ids=["replayed", "longrope"])
def test_a_batch_answers_as_transformers_does_alone(changes, card, recordings, tmp_path):
    source, prompts = source_of("phi3", tmp_path, **changes), [IDS[:3], IDS[4:37], IDS[7:8]]
    model = replay.CudaGraphBackend.load(source, card, torch.float32)
    assert isinstance(model, replay.CudaGraphBackend) == (not changes)
    stock = Decoder(load_model(source, CPU, torch.float32), source.tokenizer, Sampling(12))
    assert list(Decoder(model, source.tokenizer, Sampling(12)).complete(prompts, 3)) == list(stock.complete(prompts))


def test_only_the_running_texts_are_stepped_and_the_cache_stops_at_the_context(card, tmp_path, monkeypatch):
    source = source_of("llama", tmp_path)
    model, rows, capture = replay.CudaGraphBackend.load(source, card, torch.float32), [], replay.capture
    monkeypatch.setattr(replay, "capture", lambda step, inputs: rows.append(inputs.shape[1]) or capture(step, inputs))
    model.context = 40
    sequences = [model.new() for _ in range(6)]
    model.logits({sequence: IDS[number : number + 9] for number, sequence in enumerate(sequences[:5])})
    model.logits({sequences[5]: IDS[:20]})
    assert error(model.logits({sequences[5]: IDS[:21]}).cpu(), source, IDS[:21]) < 1e-4
    assert error(model.logits({sequences[0]: IDS[:10]}).cpu(), source, IDS[:10]) < 1e-4
    assert rows == [1] and model._store.shape[4] == 40 and model.computed == 45 + 20 + 2


@pytest.mark.parametrize("arch", ["lfm2", "qwen3_moe"])
def test_a_gguf_that_transformers_runs_keeps_its_blocks(arch, card, triton, tmp_path):
    source = source_of(arch, tmp_path, "q8_0")
    model = load_for_decoding(source, card, torch.float16)
    assert error(stepped(model, [3, 4]), source, IDS[:4]) < 0.02
    held = sum(weight.nbytes for weight in model._model.parameters())
    assert held <= 1.1 * (source.inference_bytes(torch.float16, 0) - PROCESS_BYTES)


def test_an_old_card_runs_the_reference(card, triton, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "device_facts", lambda _: DeviceFacts("nvidia", "P100", capability=(6, 0)))
    monkeypatch.setattr(gpu, "_is_new_enough", gpu._is_new_enough.__wrapped__)
    assert not gpu.serves(torch.ones(1, device=card)) and "P100" in capsys.readouterr().err


def test_a_model_that_overflows_a_cards_default_fp16_decodes_in_bf16(card, tmp_path, monkeypatch, capsys):
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder := tiny_models.build("llama", tmp_path / "m"))
    stock.model.layers[0].mlp.up_proj.weight.data *= 1e6
    stock.save_pretrained(folder)
    monkeypatch.setattr(backends, "get_dtype", lambda *_: torch.float16)
    model = load_for_decoding(open_model(folder), card, torch.float16)
    assert model.dtype == torch.bfloat16 and "overflows fp16" in capsys.readouterr().err
    assert stepped(model, [4, 5]).isfinite().all()
