"""What a model of labels has to beat: TF-IDF with a linear classifier."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowprec.data import Examples
from lowprec.data.cases import Case
from lowprec.labels.calibration import Calibration
from lowprec.labels.classification import Classification, Labeller, Outputs
from lowprec.scoring.label_stats import label_set
from lowprec.scoring.scores import Scores

_MOST_ROWS = 20_000  # to learn from; more would take longer than the report is worth
_MOST_CHARACTERS = 5_000


def _text(case: Case) -> str:
    """Never blank, since a vectorizer refuses an empty vocabulary."""
    return (
        "\n".join(turn["content"] for turn in case.messages if turn["role"] == "user").strip()[:_MOST_CHARACTERS] or "-"
    )


def _features() -> Any:
    """Words, pairs of words, and character n-grams, which suit any script."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_union

    words = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), sublinear_tf=True)
    return make_union(words, TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True))


def tfidf_out_of_fold(cases: Sequence[Case], folds: np.ndarray) -> list[Classification]:
    """For one label a row: each case's calibrated answer, from an SVM that learned the other folds."""
    from sklearn.svm import LinearSVC

    labels, places = np.unique([case.expected.strip() for case in cases], return_inverse=True)
    features = _features().fit_transform([_text(case) for case in cases])
    margins = np.full((len(cases), len(labels)), -1.0)  # that of a label which the other folds lack
    for fold in np.unique(folds):
        inside, outside = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        outside = outside[:: -(-len(outside) // _MOST_ROWS)]
        if len(known := np.unique(places[outside])) > 1:
            with warnings.catch_warnings(action="ignore"):  # of rare labels
                svm = LinearSVC(random_state=0).fit(features[outside], places[outside])
            found = svm.decision_function(features[inside])
            margins[np.ix_(inside, known)] = found if found.ndim == 2 else np.stack([-found, found], 1)
    calibration = Calibration.fit(margins, places[:, None] == np.arange(len(labels)))
    outputs = Outputs(margins, np.ones(len(cases)), [0] * len(cases), [False] * len(cases))
    return Labeller(labels.tolist(), calibration).classify(outputs)


def tfidf_labels(trained: Sequence[Case], asked: Sequence[Case]) -> list[frozenset[str]]:
    """The answers of a linear SVM."""
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import MultiLabelBinarizer
    from sklearn.svm import LinearSVC

    trained = trained[:: -(-len(trained) // _MOST_ROWS)]
    targets, texts = [label_set(case.expected) for case in trained], [_text(case) for case in asked]
    if len(set(targets)) == 1:
        return targets[:1] * len(asked)
    features, svm, learned = _features(), LinearSVC(random_state=0), [_text(case) for case in trained]
    with warnings.catch_warnings(action="ignore"):  # of rare labels, and of labels that every row has
        if all(len(labels) == 1 for labels in targets):
            model = make_pipeline(features, svm).fit(learned, [min(labels) for labels in targets])
            return [frozenset([label]) for label in model.predict(texts).tolist()]
        binarizer = MultiLabelBinarizer().fit(targets)
        model = make_pipeline(features, OneVsRestClassifier(svm)).fit(learned, binarizer.transform(targets))
        return list(map(frozenset, binarizer.inverse_transform(model.predict(texts).reshape(len(texts), -1))))


def with_tfidf_baseline(scores: Scores, trained: Examples | None = None, folds: np.ndarray | None = None) -> Scores:
    """The baseline learns from the `trained` examples or, given each case's fold, from the other folds."""
    cases = scores.cases
    if folds is None:
        learned = [case for case in trained.cases() if case] if trained else []
        return dataclasses.replace(scores, tfidf=tfidf_labels(learned, cases)) if learned else scores
    answers: dict[int, frozenset[str]] = {}
    for fold in np.unique(folds):
        inside, outside = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        given = tfidf_labels([cases[row] for row in outside], [cases[row] for row in inside])
        answers |= dict(zip(inside.tolist(), given, strict=True))
    return dataclasses.replace(scores, tfidf=[answers[row] for row in range(len(cases))])
