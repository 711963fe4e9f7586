"""The data forms, by the names that an objective `reads`."""

from lowprec.data.config import SEARCH_ROLES
from lowprec.data.forms.base import SIDES, Form
from lowprec.data.forms.conversations import encode_conversations
from lowprec.data.forms.labels import LabelReader, encode_labels, encode_texts
from lowprec.data.forms.pairs import PairReader
from lowprec.data.forms.prompts import PromptReader
from lowprec.data.forms.search import CorpusReader, SearchReader, encode_corpus, encode_search
from lowprec.data.records import RecordReader

FORMS = {
    form.name: form
    for form in (
        Form("examples", RecordReader, encode_conversations, is_supervised=True, takes_documents=True),
        Form(
            "pairs",
            PairReader,
            encode_conversations,
            per_row=2,
            own_roles=SIDES,
            advice="Train on that preference data with --config dpo.",
        ),
        Form(
            "prompts",
            PromptReader,
            encode_conversations,
            trains_answers=False,
            unread_columns="only a reward function sees",
        ),
        Form("labels", LabelReader, encode_labels, is_supervised=True, trains_answers=False, row_name="labelled texts"),
        Form(
            "search",
            SearchReader,
            encode_search,
            own_roles=SEARCH_ROLES,
            advice="Tune an embedder on them with --config embedding.",
            is_supervised=True,
            trains_answers=False,
            row_name="queries with a document",
        ),
        Form(
            "corpus", CorpusReader, encode_corpus, own_roles=("document",), trains_answers=False, row_name="documents"
        ),
        Form("texts", PromptReader, encode_texts, trains_answers=False),
    )
}
