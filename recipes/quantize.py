"""Write a model as one GGUF file for llama.cpp and Ollama, and measure what that cost."""

from dataclasses import dataclass
from typing import Any

from lowprec import get_device, get_dtype
from lowprec.config import announce, open_output
from lowprec.models import open_model
from lowprec.steps.quantize import Quantization


@dataclass
class Config(Quantization.Config):
    """The keys of `quantize`. Add your own here."""


def prepare(cfg: Config) -> Quantization:
    """Open the model, tokenize the text to calibrate and measure on, and make every check that needs no weights."""
    device = get_device(cfg.device)
    dtype = get_dtype(cfg.dtype, device)
    source = open_model(cfg.model, cfg.adapter, cfg.trust_remote_code)
    return Quantization.of(cfg, source, device, dtype)


def check(cfg: Config) -> dict[str, Any]:
    return prepare(cfg).facts()


def main(cfg: Config) -> dict[str, Any]:
    job = prepare(cfg)
    announce(job.device, job.dtype)

    with open_output(cfg, "quantize", models=[job.source]) as output:
        report = job.score_original()
        weights = job.quantize()
        report |= job.save(weights, output)
        report |= job.measure(output)
        job.write_report(report, output)

    job.print_summary(report, output)
    return report
