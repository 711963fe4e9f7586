"""The CPU decoder against transformers in fp32 on the same weights."""

import dataclasses

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowprec import RunError
from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.backends.cpu import CpuBackend
from lowprec.decoding.backends.lowering import Lowered
from lowprec.decoding.backends.transformers import TransformersBackend
from lowprec.decoding.chat import Chat
from lowprec.decoding.decoder import Decoder
from lowprec.decoding.sampling import Sampling
from lowprec.export.files import write_gguf
from lowprec.formats import FORMATS, MIXES
from lowprec.kernels import dispatch
from lowprec.kernels.panels import Panels
from lowprec.kernels.program import Cache, Program, Token
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.models.weights import WeightsByRole, read_weights, weight_reader
from lowprec.precision.facts import cpu_features
from lowprec.quant import dequantize, quantize
from lowprec.training_info.prompter import Prompter
from tests import tiny_models

pytestmark = pytest.mark.skipif(not dispatch.available_isas(), reason="needs the compiled kernels")
CPU = torch.device("cpu")
IDS = torch.randint(260, (300,), generator=torch.Generator().manual_seed(0)).tolist()
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "partial_rotary_factor": 0.75}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
ORIGINAL = {"original_max_position_embeddings": 40}


def source_of(arch, folder, format=None, **changes):
    source = open_model(tiny_models.build(arch, folder, **changes))
    if format is None:
        return source
    write_gguf(folder / "file.gguf", source, read_weights(source), format)
    return open_model(str(folder / "file.gguf"))


def error(ours, source, ids):
    with torch.no_grad():
        stock = load_model(source, CPU, torch.float32)
        stock.set_attn_implementation("eager")  # the others drop Gemma 2's soft cap
        exact = stock(torch.tensor([ids])).logits[0, -len(ours) :]
    # Rounding sends the odd token, whose scores nearly tie, to another expert.
    if source.spec and source.spec.has_experts:
        return float(((ours - exact).norm(dim=1) / exact.norm(dim=1)).quantile(0.9))
    return float((ours - exact).norm() / exact.norm())


@pytest.mark.parametrize(
    ("arch", "changes"),
    [
        *((arch, {}) for arch in tiny_models.ARCHITECTURES),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_size": 72, "num_attention_heads": 6}),
        ("llama", {"rope_parameters": LLAMA3 | ORIGINAL}),
        ("gemma4", tiny_models.GEMMA4_MOE),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [1], "moe_intermediate_size": 20}),
        ("qwen3_5", {"linear_key_head_dim": 12, "linear_value_head_dim": 70, "attention_bias": True}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0} | ORIGINAL}),
        ("phi3", {"rope_parameters": LONGROPE} | ORIGINAL),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 16}),  # GGUF cannot say these
        ("gemma2", {"query_pre_attn_scalar": 7, "final_logit_softcapping": None}),
    ],
)
def test_logits_equal_those_of_transformers_as_the_cache_grows(arch, changes, tmp_path):
    source = source_of(arch, tmp_path, **changes)
    model = load_for_decoding(source, CPU, torch.float16)
    assert isinstance(model, CpuBackend)
    sequence = model.new()
    for length, last in ((30, 30), (31, 1), (41, 1), (300, 200), (35, 2)):
        assert error(model.logits({sequence: IDS[:length]}, last), source, IDS[:length]) < 0.006


def takes_bytes(format):
    """Whether inputs are rounded to 8 bits against this format, and not to 12."""
    return format in FORMATS and FORMATS[format].code_range[1] < 127 and not FORMATS[format].table


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["q4_0", "iq4_nl", "q8_0", "q4_k_m", "bf16"])
def test_each_format_decodes_from_its_file(format, kernels, tmp_path):
    bound = 0.04 if takes_bytes(MIXES.get(format, format)) else 0.01
    source = source_of("qwen2", tmp_path, format, **(tiny_models.WIDE if format in MIXES else {}))
    model = load_for_decoding(source, CPU, torch.bfloat16)
    assert isinstance(model, CpuBackend) == (kernels != "reference")
    if kernels != "reference":
        assert error(model.logits({model.new(): IDS[:47]}, 47), source, IDS[:47]) < bound


@pytest.mark.parametrize("format", FORMATS)
@given(st.integers(1, 70), st.integers(1, 4), st.integers(1, 19), st.sampled_from([1e-20, 1.0, 1e20]), st.booleans())
def test_products_are_within_the_inputs_rounding_of_float64(format, rows, blocks, tokens, size, extreme):
    generator = torch.Generator().manual_seed(rows)
    row = FORMATS[format]
    weight, x = (torch.randn(count, row.block * blocks, generator=generator) for count in (rows, tokens))
    if extreme:  # every product at its largest and of one sign, which is where an integer sum would overflow
        weight, x = -weight.abs().sign(), x.abs().sign()
    data = quantize(weight, format)
    if extreme and not row.table:
        fit, codes = row.unpack(data.data)
        data.data.copy_(row.pack(fit, codes.fill_(row.code_range[1] if takes_bytes(format) else -128)))
    program = Program(library := dispatch.active_library())
    inputs, outputs = program.columns(row.block * blocks), program.columns(rows)
    program.project(inputs, outputs, Panels.pack(library, data.data, format))
    work = torch.zeros(tokens, program.width)
    work[:, : len(inputs)] = x * size
    program.run(work)
    values = dequantize(data).double()
    half_step = x.unflatten(1, (-1, row.group)).abs().amax(-1).repeat_interleave(row.group, 1) / (
        254 if takes_bytes(format) else 4094
    )
    difference = work[:, outputs.start : outputs.stop].double() / size - x.double() @ values.T
    assert (difference.abs() <= half_step.double() @ values.abs().T * (0.01 if extreme else 1.01)).all()


@pytest.mark.parametrize("format", FORMATS)
def test_any_bytes_multiply_and_look_up_as_the_gguf_package_decodes_them(format, kernels):
    """Inputs that are whole numbers, with the largest in every group, lose nothing to rounding."""
    if not (library := dispatch.active_library()):
        return
    row, generator = FORMATS[format], torch.Generator().manual_seed(0)
    data = torch.randint(256, (37, 2 * row.block_bytes), generator=generator).byte()
    row.write_factors(data, torch.randn(row.read_factors(data).shape, generator=generator))
    values = torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[format.upper()]))
    top = 127 if takes_bytes(format) else 2047
    x = torch.randint(-top, top, (15, 2 * row.block), generator=generator).float()
    x[:, ::16] = top
    program, matrix = Program(library), Panels.pack(library, data, format)
    inputs, found, outputs = (program.columns(width) for width in (x.shape[1], x.shape[1], 37))
    program.project(inputs, outputs, matrix)
    program.lookup(matrix, found)
    work = torch.zeros(15, program.width)
    work[:, inputs] = x
    program.run(work, [Token(22 + index, 0, 0) for index in range(15)])
    assert torch.equal(work[:, found], values[22:])
    assert ((work[:, outputs] - x.double() @ values.double().T).abs() <= 1e-6 * x.abs() @ values.abs().T).all()


EMULATED_DOTS = [pytest.param(name, marks=pytest.mark.slow) for name in ("neon-on-qemu", "avx512-on-simde")]


@pytest.mark.parametrize("name", ["avx512", "avx2", *EMULATED_DOTS])
def test_dot_product_instructions_change_no_bit(name, use_kernels):
    if name in dispatch.ISAS and dispatch._DOT_PRODUCTS[name] not in cpu_features():
        pytest.skip(f"needs {dispatch._DOT_PRODUCTS[name]}")
    use_kernels(name)
    program, generator = Program(library := dispatch.active_library()), torch.Generator().manual_seed(0)
    inputs = program.columns(512)
    for format in FORMATS:
        blocks = quantize(torch.randn(37, 512, generator=generator), format)
        program.project(inputs, program.columns(37), Panels.pack(library, blocks.data, format))
    results = torch.randn(15, program.width, generator=generator).repeat(2, 1, 1)
    for work, dots in zip(results, (False, True), strict=True):
        library.call("init", None, None, dots)
        program.run(work)
    assert torch.equal(*results)


@pytest.mark.parametrize("arch", ["llama", "gemma2", "gemma4", "qwen3_5_moe", "lfm2_moe"])
def test_a_row_gets_the_same_bits_in_any_batch_and_on_any_threads(arch, tmp_path):
    model = load_for_decoding(source_of(arch, tmp_path, "q4_0"), CPU, torch.bfloat16)
    rows, threads = [IDS[:3], IDS[5:75], IDS[9:10], IDS[20:61]], torch.get_num_threads()
    torch.set_num_threads(3)
    together = model.logits({model.new(): row for row in rows})
    torch.set_num_threads(threads)
    for row, logits in zip(rows, together, strict=True):
        sequence = model.new()
        stepped = [model.logits({sequence: row[:length]}) for length in range(1, len(row) + 1)]
        assert torch.equal(stepped[-1][0], logits)


@pytest.mark.parametrize("arch", ["qwen3_5_moe", "lfm2_moe"])
def test_recurrent_layers_and_experts_on_each_kernel_set(arch, kernels, tmp_path):
    if kernels != "reference":
        source = source_of(arch, tmp_path, "q8_0")
        model = load_for_decoding(source, CPU, torch.float16)
        assert error(model.logits({model.new(): IDS[:21]}, 21), source, IDS[:21]) < 0.02


@pytest.mark.parametrize("arch", ["qwen3_5", "lfm2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["native", "transformers"])
def test_recurrent_state_is_right_across_turns_and_in_a_batch(arch, dtype, tmp_path):
    source = source_of(arch, tmp_path)
    model, sampling = load_for_decoding(source, CPU, dtype), Sampling(8, 8)

    def answers(decoder, prompts):
        found = list(decoder.tokens(prompts, [torch.Generator() for _ in prompts]))
        return [[token for its, token in found if its == row] for row in range(len(prompts))]

    def fresh(prompt):
        return answers(Decoder(model, source.tokenizer, sampling), [prompt])[0]

    kept, first = Decoder(model, source.tokenizer, sampling), IDS[:30]
    continued = first + answers(kept, [first])[0] + IDS[40:45]
    assert answers(kept, [continued]) == [fresh(continued)]
    assert dtype == torch.float32 or kept.report()["prompt_tokens"] == 30 + 6  # the state was used, not made again
    edited = [first + IDS[50:60], first[:10], IDS[3:70], first + IDS[50:61]]
    assert answers(kept, edited) == [fresh(prompt) for prompt in edited]


def test_batches_and_chats_equal_fresh_runs(tmp_path):
    source, sampling = source_of("mistral", tmp_path, "q8_0"), Sampling(12, temperature=1.0)

    def decoder():
        return Decoder(load_for_decoding(source, CPU, torch.bfloat16), source.tokenizer, sampling)

    prompts = [IDS[:2], IDS[:40], IDS[7:20]]
    assert list(decoder().complete(prompts, 3)) == ["".join(decoder().stream(ids)) for ids in prompts]
    chat = Chat(kept := decoder(), Prompter(source.tokenizer, system="you are it " * 20))
    "".join(chat.reply("what is this"))
    first = kept.report()["prompt_tokens"]
    "".join(chat.reply("and that"))
    assert kept.report()["prompt_tokens"] - first < first


@pytest.mark.parametrize("format", [None, "q8_0"])
def test_an_overflow_is_an_error_and_not_text(format, tmp_path):
    source = source_of("llama", tmp_path)
    stock = load_model(source, CPU, torch.float32)
    stock.model.layers[0].input_layernorm.weight.data *= 1e6
    stock.save_pretrained(tmp_path)
    model = load_for_decoding(open_model(str(tmp_path)), CPU, torch.float16, format)
    with pytest.raises(RunError, match="dtype=bf16"):
        list(Decoder(model, source.tokenizer, Sampling()).stream(IDS[:9]))


def test_other_models_and_fp32_run_in_transformers(tmp_path, capsys):
    assert isinstance(load_for_decoding(source_of("llama", tmp_path / "a"), CPU, torch.float32), TransformersBackend)
    odd = source_of("llama", tmp_path / "b", hidden_act="relu")
    assert isinstance(load_for_decoding(odd, CPU, torch.bfloat16), TransformersBackend)
    assert "transformers runs it" in capsys.readouterr().err


def test_nothing_out_of_bounds_reaches_the_kernel():
    program = Program(library := dispatch.active_library())
    x, table = program.columns(24), Panels.pack(library, torch.ones(5, 24).bfloat16())
    program.lookup(table, x)
    program.attend(x, out := program.columns(8), 8, range(0), 1.0, 0.0, 0)
    caches, work = [Cache(program, torch.bfloat16, 32) for _ in range(2)], torch.zeros(2, program.width)
    for token in ((5, 1, 0), (-1, 1, 0), (0, 32, 0), (0, 1, 2), (0, 0, 0)):
        with pytest.raises(ValueError, match="outside|in order"):
            program.run(work, [Token(0, 1, 0), Token(*token)], caches)
    for mistake in (lambda: program.project(x, out, table), lambda: program.norm(x, x, torch.ones(7), 0.0)):
        with pytest.raises(ValueError, match="another"):
            mistake()
    program.run(work, [Token(4, 0, 0), Token(4, 0, 1)], caches)
    assert (work[:, out.start : out.stop] == 1).all()


def test_an_unused_tensor_or_an_unknown_kind_of_layer_is_an_error(tmp_path):
    source = source_of("llama", tmp_path)
    spec, weights = source.spec, WeightsByRole(source, weight_reader(source), {})
    for layers, message in [
        (spec.layers[:1], "no use for the tensor blk.1"),
        ((dataclasses.replace(spec.layers[0], feed_forward=object()),), "no layer of the kind object"),
    ]:
        source.spec = dataclasses.replace(spec, layers=layers)
        with pytest.raises(ValueError, match=message):
            Lowered(source.spec, weights, dispatch.active_library(), torch.bfloat16)
    assert not CpuBackend.covers(source)
