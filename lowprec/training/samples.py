"""A few held-out questions, answered before and after training for report.html."""

from collections.abc import Iterator

from lowprec.data import Examples
from lowprec.decoding import Sampling, stream
from lowprec.models.causal_lm import CausalLM
from lowprec.training.run import Run

_COUNT, _NEW_TOKENS = 3, 48


def _cases(validation: Examples | None) -> Iterator[tuple[list[int], list[int]]]:
    """Prompts and expected answers: an example's first answer or, of plain text, what follows its opening."""
    for index in range(min(_COUNT, len(validation or ()))):
        assert validation
        ids, labels = validation[index].input_ids.tolist(), validation[index].labels.tolist()
        start = next(position for position, label in enumerate(labels) if label >= 0)
        start = start if start > 1 else min(_NEW_TOKENS, len(ids) // 2)
        end = next((position for position in range(start, len(ids)) if labels[position] < 0), len(ids))
        yield ids[:start], ids[start:end]


def _held_out(run: Run) -> Examples | None:
    """None for a sharded model, where each new token would gather every weight."""
    return None if run.strategy == "fsdp" else run.validation


def questions(run: Run) -> list[dict[str, str]]:
    def text(ids: list[int]) -> str:
        return run.source.tokenizer.decode(ids, skip_special_tokens=True)

    return [{"prompt": text(prompt), "expected": text(answer)} for prompt, answer in _cases(_held_out(run))]


def answers(model: CausalLM, run: Run) -> list[str]:
    model.eval()
    sampling = Sampling(max_new_tokens=_NEW_TOKENS)
    return [
        "".join(stream(model.model, run.source.tokenizer, prompt, sampling)) for prompt, _ in _cases(_held_out(run))
    ]
