"""What a model of labels has to beat: TF-IDF with a linear classifier."""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np

from lowprec.data import Examples
from lowprec.data.cases import Case
from lowprec.scoring.label_stats import label_set
from lowprec.scoring.scores import Scores

_MOST_ROWS = 20_000  # to learn from; more would take longer than the report is worth
_MOST_CHARACTERS = 5_000


def _text(case: Case) -> str:
    return "\n".join(turn["content"] for turn in case.messages if turn["role"] == "user")[:_MOST_CHARACTERS]


def tfidf_labels(trained: Sequence[Case], asked: Sequence[Case]) -> list[frozenset[str]]:
    """The answers of a linear SVM on words, pairs of words, and character n-grams, which suit any script."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.preprocessing import MultiLabelBinarizer
    from sklearn.svm import LinearSVC

    trained = trained[:: -(-len(trained) // _MOST_ROWS)]
    targets, texts = [label_set(case.expected) for case in trained], [_text(case) for case in asked]
    if len(set(targets)) == 1:
        return targets[:1] * len(asked)
    words = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), sublinear_tf=True)
    features = make_union(words, TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True))
    svm, learned = LinearSVC(random_state=0), [_text(case) for case in trained]
    with warnings.catch_warnings(action="ignore"):  # of rare labels, and of labels that every row has
        if all(len(labels) == 1 for labels in targets):
            model = make_pipeline(features, svm).fit(learned, [min(labels) for labels in targets])
            return [frozenset([label]) for label in model.predict(texts).tolist()]
        binarizer = MultiLabelBinarizer().fit(targets)
        model = make_pipeline(features, OneVsRestClassifier(svm)).fit(learned, binarizer.transform(targets))
        return list(map(frozenset, binarizer.inverse_transform(model.predict(texts).reshape(len(texts), -1))))


def with_tfidf_baseline(scores: Scores, trained: Examples | None = None, folds: np.ndarray | None = None) -> Scores:
    """The baseline learns from the `trained` examples or, given each case's fold, from the other folds."""
    cases = [several[0].case for several in scores.by_case]
    if folds is None:
        learned = [case for case in trained.cases() if case] if trained else []
        return dataclasses.replace(scores, tfidf=tfidf_labels(learned, cases)) if learned else scores
    answers: dict[int, frozenset[str]] = {}
    for fold in np.unique(folds):
        inside, outside = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        given = tfidf_labels([cases[row] for row in outside], [cases[row] for row in inside])
        answers |= dict(zip(inside.tolist(), given, strict=True))
    return dataclasses.replace(scores, tfidf=[answers[row] for row in range(len(cases))])
