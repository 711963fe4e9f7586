"""How often the host waits for the device, and how many launches it makes. A failure shows them by source line."""

import pytest
import torch

from lowprec import ConfigError
from lowprec.cli.runner import prepare
from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.engine import Engine
from lowprec.decoding.request import Request
from lowprec.decoding.sampling import Sampling
from lowprec.models import open_model
from lowprec.optim import AdamW
from lowprec.quant.gptq import gptq
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.predictions import Batch
from lowprec.trainable.transforms import LoraConfig
from lowprec.training import loop
from tests import tiny_models
from tests.gpu.stand_in import counting
from tests.numbers import randn


@pytest.fixture
def steps(finetune, monkeypatch, tmp_path):
    """A function that gives the tally of each step of a run."""
    tallies, train_step = [], loop.train_step

    def counted(*arguments):
        with counting() as tally:
            tallies.append(tally)
            return train_step(*arguments)

    def run(device, layers, *settings, arch="llama", config=None):
        model = tiny_models.build(arch, tmp_path / f"model-{layers}", num_hidden_layers=layers)
        common = [f"model={model}", f"device={device}", "max_steps=1", "batch_size=2", "keep_last_n_checkpoints=0"]
        tallies.clear()
        finetune(f"run-{layers}", *common, *settings, config=config)
        return list(tallies)

    monkeypatch.setattr(loop, "train_step", counted)
    return run


@pytest.mark.parametrize(
    ("arch", "config", "settings", "most_reads"),
    [
        ("llama", "full", [], 5),
        ("llama", "full", ["optimizer_in_bwd=true", "~clip_grad_norm", "enable_activation_checkpointing=true"], 5),
        ("llama", "qlora", ["lora.targets=[v_proj]"], 5),
        ("llama", "qat", [], 6),
        ("gemma2", "lora", ["lora.targets=[v_proj]"], 7),  # it has two masks
    ],
)
def test_a_step_waits_a_few_times_whatever_the_depth(card, steps, arch, config, settings, most_reads):
    depths = (2, 3) if arch == "gemma2" else (1, 2)  # with each kind of layer in both
    shallow, deep = (steps(card, layers, *settings, arch=arch, config=config)[-1] for layers in depths)
    assert (deep.reads, deep.uploads) == (shallow.reads, shallow.uploads)
    assert deep.reads.total() <= most_reads and deep.uploads.total() <= 8, deep


def test_with_triton_a_step_waits_no_more_and_launches_few_kernels_a_layer(card, triton, steps):
    shallow, deep = (steps(card, layers)[-1] for layers in (1, 2))
    assert (deep.reads, deep.uploads) == (shallow.reads, shallow.uploads) and deep.reads.total() <= 5
    added = deep.launches - shallow.launches
    ours = sum(count for line, count in added.items() if line.startswith("dtypes.py"))
    assert ours == 10 and added.total() <= 180, added  # two norms, two turns and an activation, each way


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_token_is_one_replay_and_one_small_read_for_the_whole_batch(card, models, temperature):
    source, sampling = open_model(models("llama")), Sampling(9, 9, temperature, top_k=50, top_p=0.9)
    engine = Engine(load_for_decoding(source, card, torch.bfloat16), source.tokenizer, 2)
    for prompt in ([5, 6, 7], [8, 9]):
        engine.add(Request(prompt, sampling))
    engine.step(), engine.step()
    with counting() as tally:
        assert len(engine.step()) == 2
    assert (tally.reads.total(), tally.uploads.total(), tally.bytes_read) == (1, 1, 16), tally
    assert tally.launches.total() <= (80 if temperature else 20), tally.launches


def test_a_qlora_base_is_rounded_on_the_device(card, models):
    blueprint = Blueprint(open_model(models("llama")), LoraConfig(base_format="q4_0"))
    with counting() as tally:
        blueprint.fill(blueprint.empty(torch.bfloat16), card)
    assert any(line.startswith("base.py") for line in tally.launches) and tally.bytes_read == len(blueprint.formats)


def test_gptq_reads_as_few_values_for_a_wide_matrix_as_for_a_narrow_one(card):
    tallies = []
    for width in (32, 96):
        inputs = randn(200, width).to(card)
        with counting() as tally:
            gptq(inputs[:8], inputs.T @ inputs, "q4_0")
        tallies.append(tally)
    assert tallies[0].reads == tallies[1].reads and tallies[1].bytes_read < 10 * 96  # the columns' order


def test_adamw_without_triton_takes_few_launches_for_a_large_weight(mac):
    weight = torch.zeros(3 << 20, dtype=torch.bfloat16, device=mac, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    with counting() as tally:
        AdamW([weight], seed=0).step()
    assert tally.launches.total() <= 90 and not tally.reads, tally


def test_a_mac_meets_few_shapes(mac, steps):
    tallies = steps(mac, 1, "max_steps=4")
    sizes = {size for tally in tallies for shapes in tally.product_shapes for shape in shapes for size in shape[-2:]}
    assert len({size for size in sizes if size % 32}) <= 3, sizes  # the vocabulary, a head's width, a trial of 8


def test_a_mac_pads_a_pass_once_and_never_under_a_balancing_loss(mac, tmp_path):
    examples = [(ids, ids) for ids in torch.arange(5, 55).view(10, 5)]

    def tokens_computed(arch, **settings):
        source = open_model(tiny_models.build(arch, tmp_path / arch, **settings))
        model, seen = Blueprint(source).build(mac, torch.float32, 0), []
        model.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
        model.predict(Batch.pack(examples, mac))
        return seen

    assert tokens_computed("llama") == [64]
    assert tokens_computed("qwen3_moe", output_router_logits=True) == [50]


def test_what_a_card_cannot_run_is_refused_before_the_model_loads(card, models, monkeypatch):
    settings = [f"model={models('llama')}", f"device={card}"]
    with pytest.raises(ConfigError, match="needs a working Triton"):
        prepare("finetune", "full", [*settings, "compile=true"]).check()
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="need NCCL"):
        prepare("finetune", "full", settings).check()
