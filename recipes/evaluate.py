"""Measure a model's loss on a dataset and, if asked, how often it is right and how far it is from a second model."""

from dataclasses import dataclass
from typing import Any

from lowprec import get_device, get_dtype
from lowprec.config import announce, open_output
from lowprec.models import open_model
from lowprec.steps.evaluate import Evaluation


@dataclass
class Config(Evaluation.Config):
    """The keys of `evaluate`. Add your own here."""


def prepare(cfg: Config) -> Evaluation:
    """Open the model, tokenize the data, and make every check that needs no weights."""
    device = get_device(cfg.device)
    dtype = get_dtype(cfg.dtype, device)
    source = open_model(cfg.model, cfg.adapter, cfg.trust_remote_code)
    return Evaluation.of(cfg, source, device, dtype)


def check(cfg: Config) -> dict[str, Any]:
    return prepare(cfg).facts()


def main(cfg: Config) -> dict[str, Any]:
    job = prepare(cfg)
    announce(job.device, job.dtype)

    # A loss alone needs no folder, so there is one only with scores or an output_dir.
    folder = open_output(
        cfg, "evaluate", resume=cfg.resume_from_checkpoint, optional=not job.is_scored, models=job.models
    )
    with folder as output:
        scores = job.score(output)
        report = job.measure_loss() | scores
        job.save(report, output)

    job.print_summary(output)
    return report
