"""Measure a model's loss on a dataset and, if asked, how far it is from a second model."""

from dataclasses import dataclass, field
from typing import Any

from lowprec import ConfigError, get_device, get_dtype
from lowprec.config import RecipeConfig, announce, check_output, command_line, open_output
from lowprec.data import DatasetConfig, Examples, load_examples
from lowprec.models import ModelSource, load_model, open_model
from lowprec.notices import notice
from lowprec.training import evaluate


@dataclass
class Config(RecipeConfig):
    dataset: DatasetConfig = field(default_factory=lambda: DatasetConfig("sample_val"))
    reference: str | None = None


def prepare(cfg: Config) -> tuple[list[ModelSource], Examples]:
    """Make every check that needs no weights. The sources are the model and then any reference."""
    check_output(cfg)
    sources = [source := open_model(cfg.model, cfg.adapter, cfg.trust_remote_code)]
    if cfg.reference is not None:
        sources.append(reference := open_model(cfg.reference, None, cfg.trust_remote_code))
        if not source.shares_vocabulary(reference):
            raise ConfigError(
                f"reference={cfg.reference} has another vocabulary than the model. Compare like with like."
            )
    context = min((each.context_length for each in sources if each.context_length), default=None)
    examples = load_examples(cfg.dataset, source.tokenizer, context)
    source.check_tokens((example.input_ids for example in examples), "The data")
    return sources, examples


def check(cfg: Config) -> dict[str, Any]:
    dtype = get_dtype(cfg.dtype, get_device(cfg.device))
    sources, examples = prepare(cfg)
    others = sum(each.parameter_count * dtype.itemsize for each in sources[1:])
    memory = sources[0].inference_bytes(dtype, int(examples.lengths.max())) + others
    return {"parameters": sources[0].parameter_count, "peak_memory_bytes": memory}


def main(cfg: Config) -> dict[str, Any]:
    device = get_device(cfg.device)
    dtype = get_dtype(cfg.dtype, device)
    announce(device, dtype)
    sources, examples = prepare(cfg)

    with open_output(cfg, "evaluate", optional=True, models=sources) as output:
        model, *reference = (load_model(source, device, dtype) for source in sources)
        report = evaluate(model, examples, *reference)
        output.write_report(report)

    for name, value in report.items():
        print(f"{name}: {value:.6g}" if isinstance(value, float) else f"{name}: {value}")
    notice(
        f"Next: {command_line('generate', f'model={cfg.model}', *([f'adapter={cfg.adapter}'] if cfg.adapter else []))}"
    )
    return report
