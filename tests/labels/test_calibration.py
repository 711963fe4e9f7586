import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.metrics import f1_score, precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

from lowprec.data.splits import fold_numbers
from lowprec.labels.calibration import Calibration, calibration_error
from lowprec.labels.classification import Labeller, Outputs
from lowprec.scoring.label_stats import counts_by_label, macro_f1, micro_f1


def drawn(seed, count, is_multi_label=False):
    """True logits, and labels that are drawn by them."""
    generator = np.random.default_rng(seed)
    logits = 3 * generator.normal(size=(count, 5))
    if is_multi_label:
        return logits, generator.random(logits.shape) < expit(logits)
    return logits, generator.multinomial(1, softmax(logits, 1)).astype(bool)


@pytest.mark.parametrize("is_multi_label", [False, True])
@pytest.mark.parametrize("distortion", [0.3, 4])
def test_the_temperature_undoes_a_known_distortion(distortion, is_multi_label):
    logits, expected = drawn(0, 20_000, is_multi_label)
    fitted = Calibration.fit(logits * distortion, expected, is_multi_label=is_multi_label)
    assert fitted.temperature == pytest.approx(distortion, rel=0.06)


@given(st.integers(0, 1000), st.integers(1, 60), st.floats(0.3, 1))
def test_the_threshold_is_the_lowest_that_reaches_the_precision(seed, count, target):
    logits, expected = drawn(seed, count)
    fitted = Calibration.fit(logits, expected, target)
    confidences = softmax(logits / fitted.temperature, 1).max(1)
    right = expected[np.arange(count), logits.argmax(1)]
    reaching = [
        each
        for each in confidences
        if (confidences >= each).sum() >= 20 and right[confidences >= each].mean() >= target
    ]
    assert fitted.threshold() == pytest.approx(min(reaching, default=1))


def test_a_few_right_answers_do_not_make_a_model_certain():
    logits = 2.0 * np.eye(4)
    fitted = Calibration.fit(logits, np.eye(4, dtype=bool))
    assert softmax(logits / fitted.temperature, 1).max() == pytest.approx(5 / 6, abs=0.01)


def test_calibration_error_by_hand():
    confidences, right = np.array([0.95, 0.95, 0.55, 0.55]), np.array([True, True, False, False])
    assert calibration_error(confidences, right) == pytest.approx(0.5 * 0.05 + 0.5 * 0.55)


def test_each_cause_of_review():
    labeller = Labeller(["a", "b", "c"], Calibration(1, 0.9, [0.8], [0.9], least_similarity=0.5))
    logits = np.array([[9, 0, 1], [1, 0.5, 0], [9, 0, 1], [9, 0, 1]])
    outputs = Outputs(logits, np.array([1, 1, 0.4, 1]), [3] * 4, [False, False, False, True])
    answers = labeller.classify(outputs)
    assert [answer.needs_review for answer in answers] == [False, True, True, True]
    assert [answer.runner_up for answer in answers[:2]] == ["c", "b"]
    assert labeller.classify(outputs, target_precision=0.99)[0].needs_review  # which nothing has reached


_SETS = st.frozensets(st.sampled_from("abcd"))


@given(st.lists(st.tuples(_SETS, _SETS), min_size=2))
def test_f1_is_that_of_scikit_learn(outcomes):
    outcomes = [*outcomes, (frozenset("ab"), frozenset("a"))]
    by_label = counts_by_label(outcomes)
    expected, answered = map(MultiLabelBinarizer(classes=list(by_label)).fit_transform, zip(*outcomes, strict=True))
    assert micro_f1(outcomes) == pytest.approx(f1_score(expected, answered, average="micro"))
    assert macro_f1(outcomes) == pytest.approx(f1_score(expected, answered, average="macro"))
    ours = [[each.precision, each.recall, each.f1, each.expected] for each in by_label.values()]
    assert np.allclose(np.transpose(ours), precision_recall_fscore_support(expected, answered, zero_division=0))


@given(st.lists(st.integers(0, 40), min_size=1), st.integers(2, 5))
def test_folds_keep_a_question_whole_and_share_out_each_label(questions, folds):
    questions = np.array(questions, "<u8")
    numbers = fold_numbers(questions, questions % 3, folds, seed=0)
    distinct = dict(zip(questions.tolist(), numbers.tolist(), strict=True))
    assert numbers.tolist() == [distinct[question] for question in questions.tolist()]
    for label in range(3):
        counts = np.bincount([fold for question, fold in distinct.items() if question % 3 == label], minlength=folds)
        assert np.ptp(counts) <= 1
