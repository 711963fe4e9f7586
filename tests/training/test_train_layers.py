import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import lowprec

SGD = {"dtype": "fp32", "optimizer._component_": "torch.optim.SGD", "optimizer.lr": 0.1, "max_steps": 1}


def test_the_last_layer_takes_the_step_of_a_full_run_and_nothing_else_moves(tmp_path):
    base = lowprec.testing.tiny_model(tmp_path / "base")
    for name, layers in (("all", None), ("last", 1)):
        lowprec.run("finetune", "full", SGD | {"model": base, "output_dir": tmp_path / name, "train_layers": layers})
    before, whole, last = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "all", "last"))
    expected = {name: whole[name] if ".layers.1." in name else weight.float() for name, weight in before.items()}
    torch.testing.assert_close(last, expected)


@pytest.mark.parametrize("config", ["lora", "qlora"])
def test_an_adapter_covers_only_those_layers_and_resumes(config, tmp_path):
    base, run = lowprec.testing.tiny_model(tmp_path / "base"), tmp_path / "run"
    settings = {"model": base, "output_dir": run, "train_layers": 1, "resume_from_checkpoint": True}
    for steps in (1, 2):
        lowprec.run(
            "finetune", config, settings | {"max_steps": steps, "save_every_n_steps": 1, "lora.base_method": "rtn"}
        )
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), run / "adapter")
    moved = [name for name, weight in model.named_parameters() if "lora_B" in name and weight.any()]
    assert len(moved) == 7 and all(".layers.1." in name for name in moved)
    with pytest.raises(lowprec.ConfigError, match="train_layers"):
        lowprec.run("finetune", config, settings | {"max_steps": 3, "train_layers": 2, "lora.base_method": "rtn"})


def test_a_classifier_trains_its_last_layer_and_its_head(tmp_path):
    base = lowprec.testing.tiny_encoder(tmp_path / "base")
    settings = {"model": base, "output_dir": tmp_path / "run", "train_layers": 1, "folds": 2, "dtype": "fp32"}
    lowprec.run("finetune", "task", settings | {"max_steps": 2})
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "run"))
    moved = [name for name in after if not torch.equal(before[name].float(), after[name])]
    assert moved and all("layer.1." in name for name in moved)


@pytest.mark.parametrize("count", [0, 3])
def test_a_count_that_the_model_lacks_is_refused(count, tmp_path):
    with pytest.raises(lowprec.ConfigError, match="train_layers"):
        lowprec.run("finetune", "full", {"model": lowprec.testing.tiny_model(tmp_path / "m"), "train_layers": count})
