"""Replies that are a list with an item for each text, as those of /v1/classify and /v1/embeddings are."""

from collections.abc import Iterable

from lowprec.labels.classification import Classification
from lowprec.serving.bodies import Json

BYTES_A_NUMBER = 100  # in such a reply, as a Python object and as JSON


def listing(items: Iterable[Json], name: str, tokens: int) -> Json:
    """From a model called `name`, which read so many `tokens`."""
    data = [{"index": index} | item for index, item in enumerate(items)]
    return {"object": "list", "model": name, "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


def marked(item: Json, is_truncated: bool) -> Json:
    return item | {"truncated": True} if is_truncated else item


def classified(answer: Classification) -> Json:
    item = {
        "object": "classification",
        "label": list(answer.labels) if answer.is_multi_label else answer.text,
        "confidence": answer.confidence,
        "needs_review": answer.needs_review,
        "probabilities": answer.probabilities,
    }
    return marked(item, answer.is_truncated)
