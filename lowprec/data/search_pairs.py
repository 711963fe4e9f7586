"""An embedder's data: queries, each with a right document and any hard negatives."""

from dataclasses import dataclass, field

from lowprec.data.texts import LabelledTexts, TextRow


@dataclass(frozen=True, eq=False)
class QueryRow(TextRow):
    """Its own text is the query. The numbers are places among its dataset's `documents`."""

    document: int
    negatives: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class SearchPairs(LabelledTexts):
    """A subset keeps all the documents, so that held-out queries are ranked against all of them."""

    documents: tuple[TextRow, ...] = ()  # distinct, each with its text as its case's expected answer
    relevant: dict[int, frozenset[int]] = field(default_factory=dict)  # the right documents, by the query's digest
