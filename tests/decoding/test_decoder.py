import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from lowprec import ConfigError, RunError
from lowprec.chat.prompts import prompt_ids
from lowprec.decoding.chat import Chat
from lowprec.decoding.decoder import Decoder, stream
from lowprec.decoding.sampling import Sampling, pick, probabilities
from lowprec.decoding.text import whole_characters
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.training_info.prompter import Prompter
from tests import tiny_models

PROMPT = list(range(260, 272))
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
TOKENIZERS = [tiny_models.tokenizer_for(arch) for arch in ("llama", "mistral", "gemma2")]


def load(arch, folder, **changes):
    source = open_model(tiny_models.build(arch, folder, **changes))
    return load_model(source, "cpu", torch.float32), source.tokenizer


def tokens(decoder, ids=PROMPT):
    return [token for _, token in decoder.tokens([ids], [torch.Generator().manual_seed(decoder.sampling.seed)])]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("arch", "changes"),
    [
        *((arch, {}) for arch in (*tiny_models.ARCHITECTURES, "mamba", "bloom", "openai-gpt")),
        ("phi3", {"original_max_position_embeddings": 20, "rope_parameters": LONGROPE}),
    ],
)
def test_greedy_equals_recomputing_everything_at_each_step(arch, changes, tmp_path):
    model, tokenizer = load(arch, tmp_path, **changes)
    decoder, ids = Decoder(model, tokenizer, Sampling(24, 24)), list(PROMPT)
    for _ in range(24):
        logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1, : len(tokenizer)].detach()
        logits[decoder.stops] = -torch.inf
        ids.append(int(logits.argmax()))
    lengths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    assert tokens(decoder) == ids[len(PROMPT) :]
    if arch != "openai-gpt":  # it has no cache; longrope starts afresh once
        assert lengths.count(1) == (22 if changes else 23)


def test_stops_at_any_stop_token_but_not_before_the_minimum(tmp_path):
    model, tokenizer = load("llama", tmp_path)
    free = tokens(Decoder(model, tokenizer, Sampling(12, 12)))
    for stops in ([free[9], free[4]], [free[4], free[9]]):
        model.generation_config.eos_token_id = stops
        assert tokens(Decoder(model, tokenizer, Sampling(12))) == free[: min(map(free.index, stops))]
        assert len(tokens(Decoder(model, tokenizer, Sampling(12, 8)))) >= 8
    assert tokenizer.convert_tokens_to_ids("<|over|>") in Decoder(model, tokenizer, Sampling()).stops


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["llama", "gemma2", "gpt2", "bloom"])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_prompts_of_unequal_length_in_a_batch_equal_their_results_alone(arch, temperature, tmp_path):
    model, tokenizer = load(arch, tmp_path, **{"n_positions" if arch == "gpt2" else "max_position_embeddings": 40})
    sampling, prompts = Sampling(20, temperature=temperature), [PROMPT[:2], PROMPT * 3, PROMPT, PROMPT[3:]]
    alone = ["".join(stream(model, tokenizer, ids, sampling)) for ids in prompts]
    assert list(Decoder(model, tokenizer, sampling).complete(prompts, batch_size=3)) == alone


def test_the_context_bounds_the_answer_and_refuses_a_longer_prompt(tmp_path):
    model, tokenizer = load("gpt2", tmp_path, n_positions=16)
    assert len(tokens(decoder := Decoder(model, tokenizer, Sampling(50, 50)))) == 4 and decoder.cut_short == 1
    with pytest.raises(ConfigError, match="24 tokens.*context of 16"):
        stream(model, tokenizer, PROMPT * 2, Sampling())


@pytest.mark.parametrize("arch", ["llama", "gemma3", "mamba"])
def test_a_chat_equals_fresh_runs_and_reuses_its_cache(arch, tmp_path):
    model, tokenizer = load(arch, tmp_path)
    # Answers of punctuation, which tokenize again as they were written; a random model's stray bytes would not.
    allowed = torch.tensor(tokenizer.convert_tokens_to_ids(list(".,?")))
    model.lm_head.register_forward_hook(lambda _, __, out: out.index_add(-1, allowed, out.new_full((1, 1, 3), 99)))
    sampling = Sampling(6, 6)
    chat = Chat(decoder := Decoder(model, tokenizer, sampling), Prompter(tokenizer, system="you are it"))
    for text in ("what is this", "and that", "how"):
        ids = prompt_ids(tokenizer, [*chat.messages, {"role": "user", "content": text}], "you are it")
        before = decoder.report()["prompt_tokens"]
        assert "".join(chat.reply(text)) == "".join(stream(model, tokenizer, ids, sampling))
    if arch != "mamba":
        assert decoder.report()["prompt_tokens"] - before < len(ids) / 2


def test_a_long_chat_forgets_its_oldest_turns(tmp_path, capsys):
    model, tokenizer = load("gpt2", tmp_path, n_positions=64)
    chat = Chat(Decoder(model, tokenizer, Sampling(4)))
    for turn in range(8):
        "".join(chat.reply(f"turn {turn}"))
    with pytest.raises(ConfigError, match="That message"):
        "".join(chat.reply("x" * 100))
    assert chat.messages[-2]["content"] == "turn 7" and len(chat.messages) < 16
    assert "oldest turns are forgotten" in capsys.readouterr().err


def test_an_overflow_is_an_error_and_not_text(tmp_path):
    model, tokenizer = load("llama", tmp_path)
    model.half().lm_head.weight.data.fill_(6e4)
    with pytest.raises(RunError, match="dtype=bf16"):
        list(stream(model, tokenizer, PROMPT, Sampling()))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(TOKENIZERS), st.text(" \nthe.é你🙂", max_size=12))
def test_characters_stream_whole(tokenizer, text):
    ids = tokenizer.encode(f"a{text}", add_special_tokens=False)[1:]
    assert "".join(whole_characters(tokenizer, ids)) == text
    cut = tokenizer.encode(f"a{text}🙂", add_special_tokens=False)[1:-1]
    assert "".join(whole_characters(tokenizer, cut)) == text


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.floats(0.1, 3), st.integers(1, 60), st.floats(0.01, 0.99))
def test_filters_equal_those_of_transformers(seed, temperature, top_k, top_p):
    logits = torch.randn(1, 50, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    theirs = transformers.TopPLogitsWarper(top_p)(
        None, transformers.TopKLogitsWarper(top_k)(None, logits / temperature)
    )
    ours = probabilities(logits[0], Sampling(temperature=temperature, top_k=top_k, top_p=top_p))
    torch.testing.assert_close(ours, theirs[0].softmax(0))


def test_draws_follow_the_probabilities():
    chances, generator = torch.tensor([0.0, 0.6, 0.0, 0.3, 0.1, 0.0]), torch.Generator().manual_seed(0)
    draws = torch.tensor([pick(chances.log(), Sampling(temperature=1.0), generator) for _ in range(4000)])
    shares = draws.bincount(minlength=6) / len(draws)
    assert (shares - chances).abs().max() < 0.025 and not shares[chances == 0].any()
