"""The configs here are written for these tests, in torchtune's shape."""

from pathlib import Path

import pytest

import lowprec
from lowprec.cli.runner import prepare
from lowprec.errors import ConfigError
from lowprec.testing import tiny_model

COMMON = """
root: work
output_dir: ${root}/out
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: base
  checkpoint_files: [model.safetensors]
  output_dir: ${output_dir}
  recipe_checkpoint: null
device: cuda
dtype: bf16
seed: null
"""
FULL = "model: {_component_: torchtune.models.llama3.llama3_8b}\n"
LORA = """
model:
  _component_: torchtune.models.llama3.qlora_llama3_8b
  lora_attn_modules: [q_proj, output_proj]
  apply_lora_to_mlp: True
  apply_lora_to_output: False
  lora_rank: 4
"""
TRAINING = """
tokenizer: {_component_: torchtune.models.llama3.llama3_tokenizer, path: base/tokenizer.model, max_seq_len: 96}
dataset: {_component_: torchtune.datasets.alpaca_dataset, packed: False}
optimizer: {_component_: torch.optim.AdamW, lr: 3e-4, fused: True}
loss: {_component_: torchtune.modules.loss.CEWithChunkedOutputLoss}
metric_logger: {_component_: torchtune.training.metric_logging.DiskLogger, log_dir: logs}
profiler: {_component_: torchtune.training.setup_torch_profiler, enabled: False, cpu: True}
batch_size: 3
epochs: 1
max_steps_per_epoch: null
enable_activation_offloading: True
"""
INT4 = "quantizer: {_component_: torchtune.training.quantization.Int8DynActInt4Weight%sQuantizer, groupsize: 256}\n"

DPO = TRAINING.replace("alpaca_dataset", "stack_exchange_paired_dataset").replace(
    "modules.loss.CEWithChunkedOutputLoss", "rlhf.loss.DPOLoss, beta: 0.05, label_smoothing: 0"
)
TEACHER = """
teacher_model: {_component_: torchtune.models.llama3.llama3_70b}
teacher_checkpointer: {_component_: torchtune.training.FullModelHFCheckpointer, checkpoint_dir: large}
kd_loss: {_component_: torchtune.modules.loss.ForwardKLWithChunkedOutputLoss}
kd_ratio: 0.25
"""


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text: str) -> str:
    Path("theirs.yaml").write_text(COMMON + text)
    return "theirs.yaml"


def test_the_printed_config_is_the_one_that_runs(capsys):
    overrides = ["optimizer=bitsandbytes.optim.PagedAdamW8bit", "model.lora_alpha=32", "root=here", "max_steps=5"]
    cfg = prepare("lora_finetune_single_device", saved(LORA + TRAINING), overrides).cfg
    assert (cfg.model, cfg.output_dir, cfg.batch_size, cfg.max_steps) == ("base", "here/out", 3, 5)
    assert (cfg.lora.rank, cfg.lora.alpha, cfg.lora.base_format) == (4, 32, "iq4_nl")
    assert cfg.lora.targets == ["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    assert (cfg.optimizer.lr, cfg.optimizer.state_bits) == (3e-4, 8)
    printed = capsys.readouterr().err
    assert all(name in printed for name in ("PagedAdamW8bit", "NF4", "enable_activation_offloading"))
    Path("ours.yaml").write_text(printed)
    assert prepare(None, "ours.yaml", []).cfg == cfg


def test_unset_keys_keep_torchtunes_defaults_not_ours():
    cfg = prepare("full_finetune_single_device", saved(FULL + TRAINING), []).cfg
    assert (cfg.clip_grad_norm, cfg.optimizer.weight_decay, cfg.lora) == (None, 0.01, None)
    assert (cfg.lr_scheduler.name, cfg.lr_scheduler.num_warmup_steps) == ("constant", 0)
    assert (cfg.dataset.source, cfg.dataset.train_on_input, cfg.dataset.max_seq_len) == ("tatsu-lab/alpaca", True, 96)


def test_qat_and_another_optimizer():
    overrides = ["optimizer=torch.optim.SGD", "optimizer.momentum=0.5", "~optimizer.fused"]
    cfg = prepare("qat_distributed", saved(FULL + TRAINING + INT4 % "QAT"), overrides).cfg
    assert (cfg.qat.format, cfg.optimizer._component_) == ("q4_0", "torch.optim.SGD")
    assert cfg.optimizer.options == {"momentum": 0.5}


@pytest.mark.parametrize(
    "override",
    [
        "model.use_dora=True",
        "model.apply_lora_to_output=True",
        "model=torchtune.models.llama3_2_vision.llama3_2_vision_11b",
        "checkpointer=torchtune.training.FullModelMetaCheckpointer",
        "checkpointer.adapter_checkpoint=adapter.pt",
        "tokenizer.prompt_template=torchtune.data.SummarizeTemplate",
        "dataset=my.module.dataset",
        "dataset.packed=True",
        "dataset.filter_fn=keep",
        "optimizer.amsgrad=True",
        "optimizer=bitsandbytes.optim.Lion",
        "loss=my.module.Focal",
        "fake_quant_after_n_steps=100",
        "batch_sise=2",
    ],
)
def test_what_would_change_the_result_is_refused_by_name(override):
    with pytest.raises(ConfigError, match=f"\n  {override.partition('=')[0]}"):
        prepare("lora_finetune_single_device", saved(LORA + TRAINING), [override])


def test_a_prompt_stays_text():
    text = FULL + "prompt: {system: null, user: Hi}\nquantizer: null\ntop_k: 5\nenable_kv_cache: True"
    for prompt in ("007", "${root}", "None", "[a] b"):
        cfg = prepare("generate", saved(text), [f"prompt.user={prompt}"]).cfg
        assert (cfg.prompt, cfg.system, cfg.top_k, cfg.output_dir) == (prompt, None, 5, None)


def test_translated_configs_train_and_quantize_on_a_cpu():
    tiny_model(Path("base"))
    Path("a.json").write_text('[{"input": "a", "output": "b"}]')
    data = ["dataset=torchtune.datasets.instruct_dataset", "dataset.source=json", "dataset.data_files=a.json"]
    lowprec.run("full_finetune_single_device", saved(FULL + TRAINING), ["device=cpu", *data])
    overrides = ["device=cpu", "dtype=bf16", "checkpointer.checkpoint_dir=work/out", "output_dir=small"]
    report = lowprec.run("quantize", saved(FULL + INT4 % ""), overrides)
    assert report["bytes"] == Path("small/model.gguf").stat().st_size


def test_dpo_and_distillation_translate():
    Path("dpo.yaml").write_text(COMMON + FULL + DPO + "ref_checkpointer: {checkpoint_dir: base/}")
    cfg = prepare("full_dpo_distributed", "dpo.yaml", []).cfg
    assert (cfg.dpo.beta, cfg.dataset.column_map["rejected"], cfg.lora) == (0.05, "response_k", None)
    for change in ("ref_checkpointer.checkpoint_dir=other", "loss.label_smoothing=0.1"):
        with pytest.raises(ConfigError, match=change.partition(".")[0]):
            prepare("full_dpo_distributed", "dpo.yaml", [change])
    Path("kd.yaml").write_text(COMMON + LORA + TRAINING + TEACHER)
    cfg = prepare("knowledge_distillation_single_device", "kd.yaml", []).cfg
    assert (cfg.distillation.teacher, cfg.distillation.ratio, cfg.lora.rank) == ("large", 0.25, 4)
