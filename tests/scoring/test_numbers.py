from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowprec.scoring.numbers import final_number

# The texts of a row have one value, which no other row has.
ROWS = [
    ["3/4", r"\frac{3}{4}", r"$\dfrac34$", "0.75", "0,75", "75%", r"75\%", "75 percent", "¾", "6 / 8", "٠٫٧٥", "(3/4)"],
    ["1/4", "so it is 1/4."],
    [r"\frac{7}{2}", "3 1/2", "3½", r"3\frac{1}{2}", "3,5 €", "３．５", r"\frac {7} {2}"],
    [r"\frac{1}{2}", "about .5", "2^{-1}"],
    [r"-\frac{1}{2}", r"\frac{-1}{2}", "−0.5", "答案是-0.5", "it is -$0.50", r"- \frac{1}{2}"],
    ["2.5e-3", "2.5E-03", r"2.5 \times 10^{-3}", "2,5·10⁻³", "2.5 x 10^-3", "0.0025", "0.25%"],
    ["9.9e-3"],
    ["1e-7"],
    ["2e-7"],
    ["9,5", "9.50"],
    ["2,5"],
    ["1,234,567.5", "1.234.567,5", "1 234 567,5", "1'234'567.5", "12,34,567.5", r"1{,}234{,}567.5", r"1\,234\,567.5"],
    ["2 234 567,5"],
    ["42", "४२", "٤٢", "๔๒", "**42**", "42 cm²", r"42\text{ m}^2", r"42^\circ", "[42]", "is...42", "x = 42!", "B-42"],
    [r"\boxed{41} after 3 steps", r"\boxed{x = 41 \text{ km}}", "40 + 1 = 41", "1.\n- 41", "Answer: 41\n"],
    ["8", "2^3", "2³", "2**3", r"\sqrt{64}", r"\sqrt[3]{512}"],
    ["3", "3 kg", "3 K"],
    ["2", "2 millionaires"],
    [r"2\sqrt{3}", r"\sqrt{12}", "2√3", "2*sqrt(3)", r"\frac{6}{\sqrt{3}}", r"0.5 \sqrt{48}"],
    [r"5\sqrt{3}"],
    [r"\frac{\pi}{2}", "π/2", "pi/2"],
    [r"\frac{3\pi}{2}"],
    ["5 million", "5,000,000", "500万", "5000k", "$5M", "£5m", "5百万", "5 млн", "500만"],
    ["$5B", "5bn", "50亿"],
    ["50 m2", "50 g CO2"],
    ["70 m2"],
    ["-5", "- 5", "minus 5", "负5"],
    ["5"],
    ["3x^2"],
    ["5x^2"],
    [r"\boxed{x<5}"],
    [r"\boxed{x>5}"],
    [r"\boxed{2x}"],
    [r"\boxed{x=1, y=2}"],
    [r"\boxed{x=7, y=2}"],
    ["5 thousand"],
    ["0.333333333333"],
    ["1/3", r"0.\overline{3}"],
    ["3:45", "at 3:45."],
    ["2:45"],
    ["45"],
    ["2024-01-03"],
    ["2023-01-03"],
    ["(1, 3)"],
    ["(2, 3)"],
    ["1 + 2"],
    [r"\pm 3"],
    [r"\ln 2"],
    [r"\boxed{x+2}"],
    [r"\boxed{2 or 3}"],
    ["1/0"],
    [r"9^{9^{9^{9}}}"],
    ["9e999999999"],
]


def is_right(answer, expected):
    return final_number(answer).is_right_for(final_number(expected))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_a_number_equals_its_other_spellings_and_nothing_else(row):
    assert [text for text in row if not (is_right(text, row[0]) and is_right(row[0], text))] == []
    assert [(text, other[0]) for text in row for other in ROWS if other is not row and is_right(text, other[0])] == []


@pytest.mark.parametrize(
    ("answer", "expected", "right"),
    [("50%", "50", True), ("50", "50%", True), ("0.5%", "0.5", False), ("0.5%", "50%", False), ("2-5", "3-5", False)],
)
def test_percentages_and_ranges(answer, expected, right):
    assert is_right(answer, expected) == right


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("3 hours 20 minutes", "It takes 3 h and 20 min.", "7 hours 20 minutes"),
        ("1h30", "1 h 30", "2h30"),
        ("1, 2, 3", "So: 1, 2, 3.", "9, 9, 3"),
    ],
)
def test_every_part_of_a_compound_value_counts(expected, right, wrong):
    assert is_right(right, expected) and not is_right(wrong, expected)


def test_it_works_off_the_main_thread():
    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(is_right, [r"\sqrt{50}", r"\sqrt{98}"], [r"5\sqrt2", r"7\sqrt2"]))


@given(st.fractions(), st.sampled_from(["{}/{}", "So 2 + 2 is $\\frac{{{}}}{{{}}}$.", "\\boxed{{{} / {}}}, in 1 step"]))
def test_any_fraction_is_read_exactly(value, form):
    assert final_number(form.format(value.numerator, value.denominator)).value == value


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_float_is_read_exactly(value):
    assert final_number(f"It is {value!r}.").value == Fraction(repr(value))


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*"0129.,-+/^{}()[] %e√π²½", r"\frac", r"\boxed", "万"]), max_size=14).map("".join))
def test_any_text_is_read_and_equals_itself(text):
    assert final_number(text) is None or is_right(text, text)
