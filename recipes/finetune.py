"""Fine-tune a model: all of it, a LoRA adapter, or through a block format."""

from dataclasses import dataclass
from typing import Any

from lowprec import get_device, get_dtype
from lowprec.config import announce
from lowprec.models import open_model
from lowprec.training import FinetuneConfig, Run, load_training_data, print_summary, save_results, train


@dataclass
class Config(FinetuneConfig):
    """The keys of `finetune`. Add your own here."""


def prepare(cfg: Config) -> Run:
    """Open the model, tokenize the data, and make every check that needs no weights."""
    device = get_device(cfg.device)
    dtype = get_dtype(cfg.dtype, device)
    source = open_model(cfg.model, cfg.adapter, cfg.trust_remote_code)
    data = load_training_data(cfg, source)
    return Run(cfg, source, data, device, dtype)


def check(cfg: Config) -> dict[str, Any]:
    """Make the checks, and give the run's sizes."""
    return prepare(cfg).facts()


def main(cfg: Config) -> dict[str, Any]:
    """Train, save the result, and give the report."""
    run = prepare(cfg)
    announce(run.device, run.dtype)

    with run.start("finetune") as output:
        model = run.load_model()
        history = train(model, run, output)
        report = save_results(model, run, history, output)

    print_summary(run, history, report, output)
    return report
