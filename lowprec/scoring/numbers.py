"""Find the number that a text gives as its answer, and compare two by value.

Decimals and fractions are read exactly. Roots, powers and π go to math-verify's parser. Its comparison is not used: it
rounds to six places, so that 1e-7 equals 2e-7, and limits its time by a signal, which only the main thread may use.
"""

import functools
import itertools
import threading
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

import regex

# These bound the time, whatever a model writes.
_LONGEST_NUMBER, _LONGEST_FORMULA = 1000, 80
_MOST_POWERS, _MOST_BRACES, _MOST_PARENTHESES = 2, 8, 3
_DIGITS = 30  # to which an irrational value is compared
_SCALE_WORDS = {
    10**2: "hundred 百",
    10**3: "thousand k mil mille tausend 千 천 тыс тысяч",
    10**4: "万 萬 만",
    10**5: "lakh 十万",
    10**6: "million millions millones millionen mn mio 百万 백만 млн",
    10**7: "crore 千万 천만",
    10**8: "亿 億 억",
    10**9: "billion bn milliard milliards milliarden mrd 十亿 млрд",
    10**12: "trillion tn 万亿 兆 трлн",
}
_SCALES = {word: scale for scale, words in _SCALE_WORDS.items() for word in words.split()}
_SIGNS = str.maketrans({"−": "-", "–": "-", "⁄": "/", "÷": "/", "٫": ".", "٬": ",", "٪": "%", "’": "'", "⋅": "·"})
_FRAC = "⌿"  # stands for \frac, so that a number is a run of single characters
_OPERAND_END, _OPERAND_START = r"[\dπ})]", rf"[\dπ√{_FRAC}{{(]"

# In order, these bring the ways to write a number to one.
_SPELLINGS = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\p{Sc} ?[\d.,]+) ?[mM]\b|(?<=\d)M\b", " million"),
        (r"(?<=\p{Sc} ?[\d.,]+) ?[bB]\b|(?<=\d)B\b", " billion"),
        (r"(?i)(?:\bminus |\bnegative |[负負]|\A\s*- )(?=\d)", " -"),
        (r"(\d{1,9})\.(\d{0,9})\\(?:overline|bar)\{(\d{1,9})\}", lambda found: _recurring(*found.groups())),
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
        (r"(?<=\d ?(?:[a-z]{1,2} )?(?:[ck]?m|ft|in|[A-Z]{2}))[234]\b", ""),  # as in m2 and CO2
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
_SCALE = regex.compile(r" ?([十百千万萬亿億兆]+|[백천만억]+|\p{Cased}+)")
_BETWEEN_PARTS = regex.compile(r" ?(?:\p{L}{1,8}\.?,?|[°'])? ?(?:and )?")  # of 3 hours 20 minutes, or of a list
_VARIABLE = regex.compile(r"[abnxyz]\b")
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
    earlier_parts: tuple[str, ...] = ()  # the 3 of 3 hours 20 minutes

    def is_right_for(self, expected: "Number") -> bool:
        if expected.earlier_parts and self.earlier_parts[-len(expected.earlier_parts) :] != expected.earlier_parts:
            return False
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
    if boxed:
        text = boxed["group"][1:-1]
        if not regex.search(r"=.*[,;].*=|[<>]=", text):  # several equations are one answer
            text = text.rpartition("=")[2]
    text = _respelled(text)
    runs = [run for run in _RUN.finditer(text) if regex.search(r"[\dπ]", run[0])]
    if not runs:
        return None
    before, after = text[: runs[-1].start()], text[runs[-1].end() :]
    has_variable = regex.search(r"\b[a-z]$", before) or _VARIABLE.match(after)
    if boxed and (len(runs) > 1 or has_variable or regex.search(r"[-+\\<>≤≥≠]", before + after)):
        return Number(text.replace(" ", ""), None)
    if runs[-1][0].startswith("^") and before[-1:].isalpha():  # a power of a variable
        return Number(before.split()[-1] + runs[-1][0].rstrip(".,"), None)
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
    return Number(written, value, is_percentage=written.endswith("%"), earlier_parts=_earlier_parts(text, runs))


def _earlier_parts(text: str, runs: list[regex.Match]) -> tuple[str, ...]:
    """The numbers that only a unit or a comma sets apart from the last one, in a text that holds nothing else."""
    line = text.rstrip().rfind("\n") + 1
    runs = [run for run in runs if run.start() >= line]
    gaps = (text[one.end() : following.start()] for one, following in itertools.pairwise(runs))
    if not all(map(_BETWEEN_PARTS.fullmatch, gaps)):
        return ()
    return tuple(_trimmed(run[0], follows_a_word=False) for run in runs[:-1])


def _recurring(whole: str, fixed: str, repeated: str) -> str:
    """A recurring decimal as a fraction."""
    value = (int(whole + fixed) + Fraction(int(repeated), 10 ** len(repeated) - 1)) / 10 ** len(fixed)
    return str(value)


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
