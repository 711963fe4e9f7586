"""`tune validate` and `tune preview`: a look at a run before paying for it."""

import itertools
import json
import re
import sys
from typing import Any

from lowprec.cli.runner import Job
from lowprec.errors import ConfigError
from lowprec.notices import notice

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def validate(job: Job, config: str) -> None:
    facts = job.check()
    print(f"{config} is a valid config for {job.name}.")
    for name, value in facts.items():
        label = name.removesuffix("_bytes").replace("_", " ")
        if name.endswith("_bytes") and isinstance(value, int | float):
            value = f"{value / 1e9:.2f} GB" if value >= 1e9 else f"{value / 1e6:.1f} MB"
        print(f"{'expected peak memory' if name == 'peak_memory_bytes' else label}: {value}")


def _marked(example: Any, tokenizer: Any, colour: bool) -> str:
    opening, closing = ("\x1b[32m⟦", "⟧\x1b[0m") if colour else ("⟦", "⟧")
    parts = []
    pairs = zip(example.input_ids.tolist(), example.labels.tolist(), strict=True)
    for trained, run in itertools.groupby(pairs, key=lambda pair: pair[1] >= 0):
        text = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)  # data must not drive the terminal
        parts.append(f"{opening}{text}{closing}" if trained else text)
    return "".join(parts)


def preview(job: Job, count: int | None, as_json: bool) -> None:
    from lowprec.data import DatasetConfig
    from lowprec.data.forms.base import SIDES
    from lowprec.data.load import load_examples
    from lowprec.data.texts import LabelledTexts
    from lowprec.models import open_model
    from lowprec.training import FinetuneConfig, load_training_data
    from lowprec.training.objectives.table import objective_of

    cfg = job.cfg
    section = getattr(cfg, "dataset", None) or getattr(cfg, "calibration", None)
    if not isinstance(section, DatasetConfig):
        raise ConfigError(f"This {job.name} config has no dataset to preview.")
    if count is not None and count < 1:
        raise ConfigError(f"--count must be at least 1, not {count}.")
    source = open_model(cfg.model, cfg.adapter, cfg.trust_remote_code)
    objective = objective_of(cfg, source.kind)
    if isinstance(cfg, FinetuneConfig):
        examples = load_training_data(cfg, source, split=False).examples
    else:
        examples = load_examples(section, source.tokenizer, source.context_length, form=objective.reads)
    size = examples.per_row
    if as_json:
        for example in itertools.islice(examples, count and count * size):
            print(json.dumps({"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}))
        return
    if isinstance(examples, LabelledTexts):
        for number, row in enumerate(examples.rows[: count or 3], 1):
            print(
                f"--- Text {number} of {len(examples):,}: {len(row.encoded.ids)} tokens, labelled {row.case.expected!r}"
            )
            print(_marked(examples[number - 1], source.tokenizer, colour=False))
        return
    marked = "Trained tokens are" if objective.form.trains_answers else "The model writes what is"
    notice(f"{marked} between ⟦ and ⟧.")
    for index, example in enumerate(itertools.islice(examples, (count or 3) * size)):
        title = f"{'Example' if size == 1 else 'Pair'} {index // size + 1} of {len(examples) // size:,}"
        side = f", {SIDES[index % 2]}" if size == 2 else ""
        print(f"--- {title}{side}: {examples.lengths[index]} tokens, {examples.trained[index]} trained")
        print(_marked(example, source.tokenizer, sys.stdout.isatty()))
