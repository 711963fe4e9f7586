"""Find the number that a text gives as its answer, and compare two by value.

Decimals and fractions are read exactly. Roots, powers and π go to math-verify's parser. Its comparison is not used: it
rounds to six places, so that 1e-7 equals 2e-7, and limits its time by a signal, which only the main thread may use.
"""

import functools
import threading
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

import regex

# These bound the time, whatever a model writes.
_LONGEST_NUMBER, _LONGEST_FORMULA = 1000, 80
_MOST_POWERS, _MOST_BRACES, _MOST_PARENTHESES = 2, 8, 3
_DIGITS = 30  # to which an irrational value is compared
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"k": 10**3, "lakh": 10**5, "crore": 10**7, "千": 10**3, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
_SIGNS = str.maketrans({"−": "-", "–": "-", "⁄": "/", "÷": "/", "٫": ".", "٬": ",", "٪": "%", "’": "'", "⋅": "·"})
_FRAC = "⌿"  # stands for \frac, so that a number is a run of single characters
_OPERAND_END, _OPERAND_START = r"[\dπ})]", rf"[\dπ√{_FRAC}{{(]"

# In order, these bring the ways to write a number to one.
_SPELLINGS = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\(?:left|right|displaystyle)\b|\\[!()\[\]]|\\?\p{Sc}", ""),
        (r"\\[,;: ]|[^\S\n]+", " "),
        (r"\\(?:text|mathrm|mathbf|mbox)\w{0,2}\{([^{}]*)\}", r" \1"),
        (r" +", " "),
        (r"\^\{?\\circ\}?", "°"),
        (r"\{,\}", ","),
        (r" ?(?:\\?%|per ?cent\b)", "%"),
        (r"\\[dtc]?frac ?(\d) ?(\d)", rf"{_FRAC}{{\1}}{{\2}}"),
        (r"\\[dtc]?frac ?", _FRAC),
        (r"\\sqrt ?|(?<![a-z])sqrt", "√"),
        (r"√(?:\(([^()]*)\)|(\d+))", r"√{\1\2}"),
        (r"\\pi(?![a-z])|(?<![a-z])pi\b", "π"),
        (r"\\pm ?|± ", "±"),
        (r"\\div", "/"),
        (r"\\times|\\cdot|(?<=\d ?)x(?= ?10\^)", "×"),
        (r"(?<=\d)\*\*(?=-?\d)", "^"),
        (rf"(?<={_OPERAND_END} ?)[*·](?= ?{_OPERAND_START})", "×"),
        (r"\^(?:\((-?\d+)\)|([-+]?\d+(?:\.\d+)?))", r"^{\1\2}"),
        (r"(?<=[a-z]{2}|[\d /][ms])\^\{-?[123]\}", ""),  # of a unit
        (rf"(?<={_OPERAND_END}) ?([-+×/^±]) ?(?=-?{_OPERAND_START})", r"\1"),
        (rf"(?<=[{{(]) | (?=[}})])|(?<=\}}) (?=\{{)|(?<=[\d}}-]) (?=[π√{_FRAC}])", ""),
        (r"(?<![\d.,])\d{1,3}(?:[ ']\d{3})+(?![\d/])", lambda found: regex.sub("[ ']", "", found[0])),
        (r"(?<![\d./])(\d+) (\d+)/(\d+)", rf"\1{_FRAC}{{\2}}{{\3}}"),
        (r"[(\[][^()\[\]\p{L}]{1,200}[)\]]", lambda found: found[0].replace(", ", ";")),  # a point or an interval
        (r"(?<=[^\P{Cased}π])-(?=\d)(?<!\d[eE]-)", " "),  # a hyphen after a word is no minus sign
    )
]
_RUN = regex.compile(
    rf"(?:[-+±×/^%.,:;(){{}}\[\]\dπ√{_FRAC}]|(?<=[\d.])[eE](?=[-+]?\d)|(?<=\d)[千万萬亿億](?=\d))+",
)
_SCALE = regex.compile(r"(?i) ?([千万萬亿億]|[a-z]+)")
_FUNCTION = regex.compile(r"(?:\b(?:ln|log|exp|sin|cos|tan) ?|_)$")
_BOXED = regex.compile(r"\\boxed ?(?P<group>\{(?:[^{}]++|(?&group))*+\})")

_DECIMAL = regex.compile(r"(?P<digits>[\d.,]+)(?:[eE](?P<power>[-+]?\d{1,4})|×10\^\{(?P<power>[-+]?\d{1,4})\})?")
_FRACTION = regex.compile(
    rf"(?P<above>[\d.,]+)/(?P<below>-?[\d.,]+)|(?P<whole>\d*){_FRAC}\{{(?P<above>-?[\d.,]+)\}}\{{(?P<below>-?[\d.,]+)\}}"
)
# The ways to write digits, each with its mark between thousands and its decimal mark. So 1,250 is over a thousand.
_NOTATIONS = [
    (regex.compile(r"-?(?:\d+(?:\.\d+)?|\.\d+|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?:\.\d+)?)"), ",", "."),
    (regex.compile(r"-?(?:\d+,\d+|[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?)"), ".", ","),
]
_SERIES = regex.compile(r"\d+(?:\.\d+)?-(?P<last>\d+(?:\.\d+)?)|(?:\d+,){2,}(?P<last>\d+)")
_PARSING = threading.Lock()  # the parser keeps one cache for all threads


@dataclass(frozen=True)
class Number:
    """One with no `value`, such as the time 3:45 or the sum 2+3, equals only what is written alike."""

    written: str
    value: Fraction | None
    is_percentage: bool = False
    ends_a_series: bool = False  # as in 3-5 or 1,2,3

    def is_right_for(self, expected: "Number") -> bool:
        if self.value is None or expected.value is None or expected.ends_a_series:
            return self.written == expected.written
        if self.is_percentage == expected.is_percentage:
            return self.value == expected.value
        percent, plain = (self.value, expected.value) if self.is_percentage else (expected.value, self.value)
        # A question may ask for so many percent. Below 1, a plain number is taken for a share.
        return percent / 100 == plain or (percent == plain and abs(plain) >= 1)


def final_number(text: str) -> Number | None:
    """The number in the last `\\boxed{}`, or else the last in the text."""
    boxed = _BOXED.match(text, max(0, text.rfind("\\boxed")))
    text = _respelled(boxed["group"][1:-1].rpartition("=")[2] if boxed else text)
    runs = [run for run in _RUN.finditer(text) if regex.search(r"[\dπ]", run[0])]
    if not runs:
        return None
    before, after = text[: runs[-1].start()], text[runs[-1].end() :]
    if boxed and (len(runs) > 1 or regex.search(r"[-+\\]", before + after) or regex.search(r"\b[a-z]$", before)):
        return Number(text.replace(" ", ""), None)
    written = _trimmed(runs[-1][0], follows_a_word=before[-1:].isalpha())
    if function := _FUNCTION.search(before[-8:]):
        return Number(function[0].strip() + written, None)
    if len(written) > _LONGEST_NUMBER:
        return Number(written, None)
    value = _value(written.removesuffix("%"))
    if value is None and (series := _SERIES.fullmatch(written)):
        return Number(written, Fraction(series["last"]), ends_a_series=True)
    if value is not None and runs[-1][0].endswith(written) and (word := _SCALE.match(after)):
        value *= 1 if word[0] in (" k", " K") else _SCALES.get(word[1].lower(), 1)  # that K is kelvin
    return Number(written, value, is_percentage=written.endswith("%"))


def _respelled(text: str) -> str:
    # NFKC alone would make 10² into 102, and 1½ into 11/2.
    text = regex.sub(r"[⁺⁻]?[⁰¹²³⁴-⁹]+", r"^\g<0>", text)
    text = regex.sub(r"[¼-¾⅐-⅞]", r" \g<0>", text).replace("，", ", ")
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    text = regex.sub(r"[^\D0-9]", lambda digit: str(unicodedata.decimal(digit[0], digit[0])), text)
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _trimmed(run: str, follows_a_word: bool) -> str:
    """Without the punctuation and the brackets of the sentence around it."""
    run = run.lstrip(".") if follows_a_word or run.startswith("..") else run
    for _ in range(_MOST_BRACES):
        run = run.lstrip(",:;)]}").rstrip(".,:;-/([{")
        for opening, closing in ("()", "[]", "{}"):
            surplus = run.count(opening) - run.count(closing)
            if surplus > 0:
                run = run.removeprefix(opening)
            elif surplus < 0:
                run = run.removesuffix(closing)
            elif run.startswith(opening) and run.find(closing) == len(run) - 1 and ";" not in run:
                run = run[1:-1]
    return run


def _value(written: str) -> Fraction | None:
    sign = -1 if written.startswith("-") else 1
    unsigned = written[1:] if written.startswith(("-", "+")) else written
    if found := _DECIMAL.fullmatch(unsigned):
        digits = _decimal(found["digits"])
        return None if digits is None else sign * digits * Fraction(10) ** int(found["power"] or 0)
    if found := _FRACTION.fullmatch(unsigned):
        above, below = _decimal(found["above"]), _decimal(found["below"])
        return None if above is None or not below else sign * (int(found["whole"] or 0) + above / below)
    # Plain arithmetic is left undone, or repeating the question would be a right answer.
    is_closed_form = regex.search("[π√]", written) or regex.fullmatch(
        rf"[\d.{{}}^{_FRAC}/]+", unsigned.replace("{-", "{")
    )
    return _formula_value(written) if is_closed_form and regex.search(rf"[π√^{_FRAC}]", written) else None


def _decimal(digits: str) -> Fraction | None:
    for pattern, thousands, point in _NOTATIONS:
        if pattern.fullmatch(digits):
            return Fraction(digits.replace(thousands, "").replace(point, "."))
    return None


@functools.lru_cache(maxsize=4096)
def _formula_value(written: str) -> Fraction | None:
    powers, small_powers = written.count("^"), regex.findall(r"\^\{-?\d{1,2}(?:[./]\d)?\}(?!\^)", written)
    if len(written) > _LONGEST_FORMULA or powers > min(len(small_powers), _MOST_POWERS):
        return None
    if written.count("{") > _MOST_BRACES or written.count("(") > _MOST_PARENTHESES:
        return None
    if regex.search(r"[,:;%±eE]|\[(?!\d\])", written):  # a list, or more than one value
        return None
    from latex2sympy2_extended import latex2sympy  # only now, since it takes a second

    latex = regex.sub(r"\d*\.\d+", lambda found: f"({Fraction(found[0])})", written)  # as floats, they would be rounded
    for sign, command in (("π", "\\pi "), ("√", "\\sqrt"), (_FRAC, "\\frac"), ("×", "\\times ")):
        latex = latex.replace(sign, command)
    try:
        with _PARSING:
            return Fraction(str(latex2sympy(latex, normalization_config=None).evalf(2 * _DIGITS).evalf(_DIGITS)))
    except Exception:  # the parser raises plain ones; and what is not real is no Fraction
        return None
