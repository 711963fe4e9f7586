"""A GGUF that is opened without transformers has the tokens, prompts and logits that it has with it."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jinja2.exceptions import SecurityError

from lowprec import ConfigError
from lowprec.chat.jinja import render
from lowprec.chat.stop_tokens import stop_tokens
from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.backends.cpu import CpuBackend
from lowprec.gguf.container import Container
from lowprec.gguf.tokenizer import GgufTokenizer
from lowprec.models import open_model
from lowprec.models.gguf_source import GgufSource
from tests import tiny_models
from tests.data import real_templates
from tests.data.chat_styles import make_tokenizer
from tests.decoding.test_cpu_backend import CPU, IDS, source_of

pytestmark = pytest.mark.skipif(not CpuBackend.suits(CPU, torch.float16), reason="needs the compiled kernels")


def logits(source):
    model = load_for_decoding(source, CPU, torch.float16)
    assert isinstance(model, CpuBackend)
    return model.logits({model.new(): IDS[:40]}, 8)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("arch", "changes"), [*((arch, {}) for arch in tiny_models.ARCHITECTURES), ("gemma4", tiny_models.GEMMA4_MOE)]
)
def test_it_is_the_same_model(arch, changes, tmp_path):
    whole = source_of(arch, tmp_path, "f16", **changes)
    quick = open_model(whole.name, for_decoding=True)
    torch.testing.assert_close(logits(quick), logits(whole), atol=2e-3, rtol=2e-3)
    assert isinstance(quick, GgufSource) and "whole" not in vars(quick)
    assert (quick.spec, quick.context_length) == (whole.spec, whole.context_length)
    assert len({tuple(stop_tokens(each.tokenizer, each.generation_config)) for each in (quick, whole)}) == 1
    assert quick.whole.parameter_count == whole.parameter_count


@pytest.mark.parametrize("arch", ["llama", "gemma2", "phi3", "qwen2"])
def test_it_has_the_same_tokens(arch, tmp_path):
    theirs = (whole := source_of(arch, tmp_path, "f16")).tokenizer
    ours = open_model(whole.name, for_decoding=True).tokenizer
    assert (len(ours), ours.get_vocab(), ours.bos_token_id) == (len(theirs), theirs.get_vocab(), theirs.bos_token_id)
    assert ours.added_tokens_decoder == theirs.added_tokens_decoder

    @given(st.lists(st.text() | st.sampled_from([" ", "\n", *theirs.all_special_tokens])).map("".join), st.booleans())
    def check(text, special):
        assert (ids := ours.encode(text, special)) == theirs.encode(text, add_special_tokens=special)
        assert ours.decode(ids, special) == theirs.decode(ids, special, clean_up_tokenization_spaces=False)

    check()


def outcome(tokenizer, case, asks):
    try:
        arguments = {"tools": case.get("tools"), "add_generation_prompt": asks, "tokenize": False}
        return tokenizer.apply_chat_template(case["messages"], **arguments)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize(
    "names", [real_templates.NAMES[::12], pytest.param(real_templates.NAMES, marks=pytest.mark.slow)]
)
def test_real_templates_render_as_in_transformers(names):
    theirs = make_tokenizer("")
    for name in names:
        theirs.chat_template = (real_templates.FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
        ours = GgufTokenizer(theirs.backend_tokenizer, theirs.chat_template, theirs.special_tokens_map)
        for number, case in enumerate(real_templates.CASES.values()):
            assert outcome(ours, case, number % 2 == 0) == outcome(theirs, case, number % 2 == 0), name


@pytest.mark.parametrize(
    "template", ["{{ messages.append(1) }}", "{{ ''.__class__.__mro__ }}", "{{ namespace(__html__=1) }}"]
)
def test_a_template_stays_in_its_sandbox(template):
    with pytest.raises(SecurityError):
        render(template, [{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize("lost", ["blk.1.attn_q_norm", "blk.0.ffn_down", "output_norm"])
def test_a_file_that_lacks_a_tensor_is_refused(lost, tmp_path):
    source_of("qwen3", tmp_path, "f16")
    path, renamed = tmp_path / "file.gguf", lost[:-1] + "x"
    path.write_bytes(path.read_bytes().replace(f"{lost}.weight".encode(), f"{renamed}.weight".encode()))
    assert f"{renamed}.weight" in Container(path).tensors
    with pytest.raises(ConfigError, match=f"{lost}.weight is missing"):
        logits(open_model(str(path), for_decoding=True))


@pytest.mark.slow
def test_generating_imports_neither_transformers_nor_torchs_compiler(tmp_path):
    name = source_of("llama", tmp_path, "q4_0").name
    program = (
        f"import sys, lowprec; lowprec.run('generate', None, ['model={name}', 'max_new_tokens=2', 'device=cpu']);"
        "sys.exit(', '.join({'transformers', 'torch._dynamo', 'sympy', 'datasets'} & set(sys.modules)) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr
