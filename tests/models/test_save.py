"""What a LoRA run saves, and how that is opened again."""

import errno
from pathlib import Path

import pytest

import lowprec
from lowprec.models import open_model
from lowprec.testing import tiny_model
from lowprec.trainable.saving import _save_tokenizer


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_disk_that_fills_at_the_tokenizer_is_an_os_error(tmp_path):
    (tmp_path / "tokenizer.json").symlink_to("/dev/full")
    with pytest.raises(OSError) as failure:
        _save_tokenizer(tmp_path, open_model(tiny_model(tmp_path / "model")).tokenizer)
    assert failure.value.errno == errno.ENOSPC


def test_an_adapter_is_not_applied_to_the_model_that_it_is_merged_into(tmp_path):
    base, out = tiny_model(tmp_path / "model"), tmp_path / "out"
    lowprec.run("finetune", "lora", [f"model={base}", f"output_dir={out}", "max_steps=1", "dataset.max_examples=2"])
    for adapter in (out, out / "adapter", out / "checkpoints" / "step-000001"):
        with pytest.raises(lowprec.ConfigError, match="merged in already"):
            open_model(str(out), str(adapter))
        assert open_model(str(base), str(adapter)).adapter
