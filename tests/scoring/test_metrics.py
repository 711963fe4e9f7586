import pytest

from lowprec.chat.tool_calls import as_call
from lowprec.data.cases import Case
from lowprec.decoding.answers import Answer
from lowprec.scoring.metrics import load_metrics
from lowprec.scoring.scores import interval


@pytest.mark.parametrize(
    ("name", "completion", "expected", "score"),
    [
        ("exact_match", " yes\n", "yes", 1),
        ("exact_match", "Yes", "yes", 0),
        ("exact_match", "<think>\nno\n</think>\n\nyes", "yes", 1),
        ("json", '{"b":[1.0], "a":null}', '{"a": null, "b": [1]}', 1),
        ("json", '{"a": true}', '{"a": 1}', 0),
        ("json", '<think>hm</think> {"a": "</think>"}', '{"a": "</think>"}', 1),
        ("f1", "A+", "A-", 0),
        ("f1", "C++", "C#", 0),
        ("json", "nul", "null", 0),
        ("number", "2 + 3, so $1,250.00.", "#### 1250", 1),
        ("number", "pages 3-5", "5", 1),
        ("number", "it is -$5", "5", 0),
        ("number", "1,2,3", "3", 1),
        ("number", "about .5", "0.50", 1),
        ("number", "none", "0", 0),
        ("exact_match", "Malmo\u0308", "Malmö", 1),
        ("exact_match", "x2", "x²", 0),
        ("json", '{"e\u0301": "e\u0301"}', '{"é": "é"}', 1),
        ("json", "[0.10000000000000000001]", "[0.1]", 0),
        ("f1", "The cat sat", "a cat sat.", 2 / 3),
        ("f1", "今天天气非常好我很乐", "今天天气非常好我很喜", 0.9),
        ("f1", "東京へ行く", "大阪へ行く", 0.6),
        ("f1", "ฉันกินข้าว", "ฉันกินน้ำ", 2 * 5 / 13),
        ("f1", "मैं किताब पढ़ता हूँ", "मैं कातिब पढ़ता हूँ", 0.75),
        ("f1", "나는 학교에 간다", "나는 집에 간다", 2 / 3),
        ("f1", "iPhone手机", "ＩＰＨＯＮＥ 手机", 1),
        ("f1", "cafe\u0301", "Café", 1),
        ("f1", "3.5", "5.3", 0),
        ("f1", "-5", "5", 0),
        ("f1", "👍", "👎", 0),
        ("f1", "", "?", 0),
    ],
)
def test_texts(name, completion, expected, score):
    [metric] = load_metrics([name])
    assert metric(Answer(completion, completion), Case([], [], expected, [], {}, "row")) == pytest.approx(score)


def test_calls_match_by_name_and_arguments_in_any_order():
    [metric], (a, b) = load_metrics(["tool_call"]), (as_call("f", {"x": 1}), as_call("f", {"x": "1"}))
    case = Case([], [], "", [a | {"id": "7"}, b], {}, "row")
    assert [metric(Answer("", "", calls), case) for calls in ([b, a], [a, a], [a], [a, b, b])] == [1, 0, 0, 0]


@pytest.mark.parametrize(("right", "count"), [(81, 263), (1, 29), (7, 8)])
def test_wilsons_interval_ends_where_the_score_test_just_rejects(right, count):
    for end in interval([1.0] * right + [0.0] * (count - right)):
        assert abs(right / count - end) / (end * (1 - end) / count) ** 0.5 == pytest.approx(1.959964)


def test_other_scores_get_the_normal_interval():
    assert interval([1.0, 2.0, 3.0]) == pytest.approx([2 - 1.959964 / 3**0.5, 2 + 1.959964 / 3**0.5])
    assert interval([0.5]) is None and interval([1.0] * 5)[1] == 1
