"""Answer a prompt, a file of prompts, or a conversation. Only the answers go to stdout."""

from dataclasses import dataclass
from typing import Any

from lowprec import get_device, get_dtype
from lowprec.config import announce, open_output
from lowprec.models import open_model
from lowprec.steps.generate import Generator


@dataclass
class Config(Generator.Config):
    """The keys of `generate`. Add your own here."""


def prepare(cfg: Config) -> Generator:
    """Open the model, tokenize the prompts, and make every check that needs no weights."""
    device = get_device(cfg.device, decoding=True)
    dtype = get_dtype(cfg.dtype, device)
    source = open_model(cfg.model, cfg.adapter, cfg.trust_remote_code, for_decoding=True)
    return Generator.of(cfg, source, device, dtype)


def check(cfg: Config) -> dict[str, Any]:
    return prepare(cfg).facts()


def main(cfg: Config) -> dict[str, Any]:
    job = prepare(cfg)
    announce(job.device, job.dtype)

    with open_output(cfg, "generate", optional=True, models=[job.source]) as output:
        job.load_model()
        try:
            if cfg.interactive:
                job.converse()
            elif cfg.prompts_file is not None or cfg.n > 1:
                job.answer_each()
            else:
                job.answer()
        except KeyboardInterrupt:  # keep what was answered
            output.write_report(job.report())
            raise
        output.write_report(job.report())

    job.print_summary()
    return job.report()
