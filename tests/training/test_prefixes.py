"""A prefix that is computed once gives the loss and gradients of examples that are each computed whole."""

import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import lowprec
from lowprec.data.examples import TokenFile
from lowprec.distributed.world import World
from lowprec.kernels.attention import Visibility, masked_attention
from lowprec.models import open_model
from lowprec.nn import fused
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.predictions import Batch
from lowprec.trainable.prefixes import TokenTree
from lowprec.training.objectives.base import Selection
from lowprec.training.objectives.sft import Sft
from lowprec.training.passes import Groups, room_with_prefix
from tests.numbers import error
from tests.training.outputs import metrics

CPU = torch.device("cpu")


def random_tree(seed, count=6, longest=45):
    """Each example follows an earlier one for a while, perhaps to its end or not at all, and then goes its own way."""
    random, examples = np.random.default_rng(seed), []
    for _ in range(count):
        stem = examples[random.integers(len(examples))] if examples else np.arange(0)
        stem = stem[: random.choice([0, len(stem), *random.integers(len(stem) + 1, size=4)])]
        examples.append(np.concatenate([stem, random.integers(5, 200, random.integers(2 * (len(stem) < 2), longest))]))
    return examples


def distinct_prefixes(examples):
    return len({tuple(example[:end]) for example in examples for end in range(1, len(example) + 1)})


def as_dataset(examples):
    file = TokenFile()
    for example in examples:
        file.append(example, np.arange(len(example)) > 0)
    return file.finish()


@given(st.lists(st.lists(st.sampled_from([1, 2, 256, 257]), min_size=1, max_size=6), min_size=1, max_size=9))
def test_a_tree_has_each_prefix_once_and_starts_with_its_longest_path(examples):
    tree = TokenTree.of([np.array(example) for example in examples], share=True)
    assert len(tree.tokens) == distinct_prefixes(examples)
    assert [tree.tokens[path].tolist() for path in tree.paths] == examples
    assert all(tree.depths[path].tolist() == list(range(len(path))) for path in tree.paths)
    longest = max(map(len, examples))
    assert tree.depths[:longest].tolist() == list(range(longest))


@pytest.mark.parametrize("seed, window, cap", [(0, 999, 0.0), (1, 7, 0.0), (2, 40, 5.0)])
def test_the_kernel_attends_along_each_path(kernels, seed, window, cap):
    if kernels == "reference":
        pytest.skip("The reference path takes a tree as a mask")
    tree = TokenTree.of(random_tree(seed), share=True)
    size, longest = len(tree.tokens), int(tree.depths.max()) + 1
    mask = torch.zeros(size, size, dtype=torch.bool)
    for path in tree.paths:
        for depth, token in enumerate(path):
            mask[token, path[max(0, depth + 1 - window) : depth + 1]] = True
    ends = torch.arange(1, longest + 1)[None]
    visible = Visibility.from_intervals((ends - window).clamp(min=0), ends, longest).along(torch.tensor(tree.depths))
    torch.manual_seed(seed)
    inputs = [torch.randn(size, heads, 24, requires_grad=True) for heads in (4, 2, 2)]
    ours = fused.attention(*inputs, visible, 0.3, cap)
    exact = masked_attention(*(x.double().transpose(0, 1) for x in inputs), mask, 0.3, cap).transpose(0, 1)
    upstream = torch.randn_like(ours)
    assert error(ours, exact) < 1e-5
    for got, wanted in zip(*(torch.autograd.grad(out, inputs, upstream) for out in (ours, exact)), strict=True):
        assert error(got, wanted) < 1e-5


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["llama", "gemma2", "gemma4", "qwen3_moe"])
def test_random_trees_give_transformers_loss_and_gradients(models, arch):
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        models(arch), attn_implementation="eager", dtype=torch.float32
    )
    model = Blueprint(open_model(str(models(arch)))).build(CPU, torch.float32)
    assert model.shares_prefixes
    for seed in range(2):
        random = torch.Generator().manual_seed(seed)
        pairs = [(ids := torch.from_numpy(each), ids.clone()) for each in random_tree(seed)]
        for _, labels in pairs:  # a shared token is then a target of some of its examples only
            labels[:-1][torch.rand(len(labels) - 1, generator=random) < 0.5] = -100
        expected = sum(stock(ids[None], labels=labels[None]).loss * (labels[1:] >= 0).sum() for ids, labels in pairs)
        batch = Batch.pack(pairs, CPU, share_prefixes=True)
        loss = model(batch, Sft().loss)
        assert batch.branches and error(loss, expected) < 1e-5
        loss.backward(), expected.backward()
    embeddings = [each.get_input_embeddings().weight.grad for each in (model.model, stock)]
    norms = [
        torch.nn.utils.get_total_norm([p.grad for p in each.parameters() if p.grad is not None])
        for each in (model, stock)
    ]
    assert error(*embeddings) < 1e-4 and error(*norms) < 1e-4


@pytest.mark.parametrize("arch", ["lfm2", "qwen3_5"])
def test_a_model_with_recurrent_layers_shares_nothing(models, arch):
    model = Blueprint(open_model(str(models(arch)))).build(CPU, torch.float32)
    with torch.no_grad():
        assert model.packs and not model.shares_prefixes and not model._follows_branches()


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(1, 2), st.integers(1, 3), st.integers(1, 300))
def test_passes_hold_every_example_once_and_keep_to_their_budget(seed, size, ranks, budget):
    examples = random_tree(seed, 12, 90)
    groups = Groups(Selection(as_dataset(examples), np.arange(12)), size, share_prefixes=True)
    for divide in (groups.training_passes, groups.evaluation_passes):
        passes = [each.indices for rank in range(ranks) for each in divide(budget, World(rank, ranks)) if each.share]
        assert sorted(sum(passes, [])) == list(range(12))
        for chosen in ([examples[index] for index in indices] for indices in passes if len(indices) > size):
            prefix = sum(
                distinct_prefixes([each[:end] for each in chosen]) == end for end in range(1, min(map(len, chosen)) + 1)
            )
            assert distinct_prefixes(chosen) <= room_with_prefix(budget, prefix)


def test_examples_that_begin_alike_share_a_pass_though_their_prefix_fills_the_budget():
    random = np.random.default_rng(0)
    prompts = random.integers(5, 200, (2, 150))
    examples = [np.concatenate([prompts[number % 2], random.integers(5, 200, 10)]) for number in range(16)]
    groups = Groups(Selection(as_dataset(examples), np.arange(16)), 1, share_prefixes=True)
    for divide in (groups.training_passes, groups.evaluation_passes):
        assert sorted(sorted(each.indices) for each in divide(100, World())) == [[*range(0, 16, 2)], [*range(1, 16, 2)]]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings", ["epochs=1", "lora.rank=4 enable_activation_checkpointing=true", "optimizer_in_bwd=true"]
)
def test_a_run_is_the_same_with_and_without_sharing(finetune, settings):
    common = ["dtype=fp32", "dataset.system=" + "answer in few words. " * 8, "val_fraction=0.3", *settings.split()]
    shared, whole = (finetune(str(on), *common, f"share_prefixes={on}", arch="gemma2") for on in (True, False))
    for key in ("loss", "grad_norm", "val_loss", "tokens"):
        assert metrics(shared, key) == pytest.approx(metrics(whole, key), rel=1e-4)
    assert metrics(whole, "computed_tokens") == metrics(whole, "tokens")
    assert sum(metrics(shared, "computed_tokens")) < 0.7 * sum(metrics(shared, "tokens"))
    assert json.loads((shared / "report.json").read_text())["computed_tokens"] == sum(
        metrics(shared, "computed_tokens")
    )


def test_evaluate_is_the_same_with_and_without_sharing(models, data):
    common = [f"model={models('llama')}", f"dataset.source={data}", "dtype=fp32"]
    shared, whole = (lowprec.run("evaluate", None, [*common, f"share_prefixes={on}"]) for on in (True, False))
    assert shared["loss"] == pytest.approx(whole["loss"], rel=1e-5) and shared["tokens"] == whole["tokens"]
