"""Write a table back with the model's answer to each row."""

from dataclasses import dataclass
from typing import Any

from lowprec import get_device, get_dtype
from lowprec.config import announce, open_output
from lowprec.models import open_model
from lowprec.steps.predict import Predictor


@dataclass
class Config(Predictor.Config):
    """The keys of `predict`. Add your own here."""


def prepare(cfg: Config) -> Predictor:
    """Open the model, read the table through once, and make every check that needs no weights."""
    device = get_device(cfg.device, decoding=True)
    dtype = get_dtype(cfg.dtype, device)
    source = open_model(cfg.model, cfg.adapter, cfg.trust_remote_code, for_decoding=True)
    return Predictor(cfg, source, device, dtype)


def check(cfg: Config) -> dict[str, Any]:
    return prepare(cfg).facts()


def main(cfg: Config) -> dict[str, Any]:
    job = prepare(cfg)
    announce(job.device, job.dtype)
    job.load_model()

    with open_output(cfg, "predict", resume=cfg.resume_from_checkpoint) as output:
        job.answer(output)
        report = job.save(output)

    job.print_summary(report)
    return report
