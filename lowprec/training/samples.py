"""A few held-out questions, answered before and after training for report.html."""

import itertools
from collections.abc import Iterator

from lowprec.decoding.decoder import stream
from lowprec.decoding.sampling import Sampling
from lowprec.trainable.base import Trainable
from lowprec.training.run import Run

_COUNT, _NEW_TOKENS = 3, 48

Sample = dict[str, str]


def _cases(run: Run) -> Iterator[tuple[list[int], list[int]]]:
    """Prompts and expected answers: an example's first answer or, of plain text, what follows its opening."""
    # A run with a metric shows its wrong answers instead. In a sharded one, each token would gather every weight.
    if run.validation is None or run.answering or run.strategy == "fsdp":
        return
    for example in itertools.islice(run.validation.firsts(), _COUNT):
        ids, trained = example.input_ids.tolist(), (example.labels >= 0).tolist()
        start = trained.index(True)
        if start <= 1:  # plain text, which is trained from its second token
            start = min(_NEW_TOKENS, len(ids) // 2)
        end = next((position for position in range(start, len(ids)) if not trained[position]), len(ids))
        yield ids[:start], ids[start:end]


def _answered(model: Trainable, run: Run) -> Iterator[tuple[Sample, str]]:
    tokenizer, sampling = run.source.tokenizer, Sampling(max_new_tokens=_NEW_TOKENS)
    model.eval()
    for prompt, expected in _cases(run):
        question = {
            "prompt": tokenizer.decode(prompt, skip_special_tokens=True),
            "expected": tokenizer.decode(expected, skip_special_tokens=True),
        }
        yield question, "".join(stream(model.model, tokenizer, prompt, sampling))


def before_training(model: Trainable, run: Run) -> list[Sample]:
    """Each question's `prompt`, its `expected` answer, and the model's as `before`."""
    return [question | {"before": answer} for question, answer in _answered(model, run)]


def after_training(model: Trainable, run: Run, before: list[Sample]) -> list[Sample]:
    """The same with `after`. A resumed run may have other held-out data, whose `before` is then empty."""
    earlier = {sample["prompt"]: sample["before"] for sample in before}
    return [
        question | {"before": earlier.get(question["prompt"], ""), "after": answer}
        for question, answer in _answered(model, run)
    ]
