"""A folder has one current result, and exit 0 means that it was written."""

import pytest

import lowprec
from lowprec import ConfigError
from lowprec.models import ModelSource
from lowprec.testing import tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("recipe", ["finetune", "quantize", "generate", "evaluate"])
def test_a_failed_download_costs_no_earlier_result(recipe, model, tmp_path, monkeypatch):
    def fail(self):
        raise ConfigError("could not be fetched")

    (report := tmp_path / "report.json").write_text("{}")
    monkeypatch.setattr(ModelSource, "weight_files", fail)
    with pytest.raises(ConfigError, match="could not be fetched"):
        lowprec.run(recipe, overrides=[f"model={model}", f"output_dir={tmp_path}", "overwrite=true"])
    assert report.exists()
