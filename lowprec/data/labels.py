"""Whether a dataset's answers are a set of labels, and the one spelling of each."""

import re
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from lowprec.data.cases import Case
from lowprec.readers.columns import LABELS, column_name

MAX_LABELS = 5000
MAX_LABEL_LENGTH = 200
_ENOUGH_QUESTIONS = 3  # an answer that is given to so many different questions is a class
_FEW_ANSWERS, _FEW_NAMED_LABELS = 4, 8  # among so few, two questions are enough; the second is for a label column
_MOST_RATINGS = 11  # more numbers than 0 to 10 are quantities, unless a label column holds them
_FEW_CHOICES, _MOST_LABELS_A_ROW = 32, 0.75
_MOST_SINGLETONS = 0.1  # of the distinct answers: with more that occur once, new rows will bring new answers
_SAMPLED_QUESTIONS, _MOSTLY_COPIED = 100, 0.8
_CODE = re.compile(r"\d{4}")  # a PIN, a postcode or a year
_CONTACT = re.compile(r"(\d[ ()./-]{0,2}){7}|\w@\w+[\w.-]*\.\w|://")  # a phone or account number, or an address
_NUMBER = re.compile(r"[-+\d\s.,%$]+")
_FREE_TEXT = re.compile(r"^[{\[]|(\S+ ){7}|\S \S+ .*[.!?]$|.{6}[。！？]$")
_NARROW = {ord(char) + 0xFEE0: char for char in string.ascii_letters + string.digits}  # from their full-width forms
_WORD_JOINER = re.compile(r"(?<=[^\W\d_])[_-](?=[^\W\d_])")


def label_key(answer: str) -> str:
    """What the spellings of one label share: `Card_Lost` is `card lost`, and `1.0` is `1`. JSON stays as it is."""
    answer = answer.strip()
    if answer.startswith(("{", "[")):
        return answer
    words = _WORD_JOINER.sub(" ", unicodedata.normalize("NFC", answer).translate(_NARROW)).casefold().split()
    if 0 < len(words) <= 2:  # longer ones that end so are sentences
        words[-1] = re.sub(r"(?<=\w)\.$", "", words[-1])
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(words))


def has_contact_details(answers: Iterable[str]) -> bool:
    return any(_CONTACT.search(answer) for answer in answers)


class AnswerTally:
    """What a dataset's answers are like."""

    def __init__(self, template_args: dict[str, Any] | None = None) -> None:
        self.template_args = template_args or {}  # with which they were asked for
        self.calls_tools = False
        self.has_any = False  # plain text has no answers, and prompts need none
        self.schema: dict[str, Any] | None = None  # against which they were checked
        self._count = 0
        self._has_label_column = False
        self._are_short = True  # once it is False, nothing more is counted
        self._spellings: dict[str, Counter[str]] = defaultdict(Counter)  # both are by label_key
        self._questions: dict[str, set[int]] = defaultdict(set)
        self._sample: list[tuple[str, str]] = []  # questions with their answers, both as label_key spells them

    def add(self, case: Case | None, question: int) -> None:
        self._count += 1
        self.has_any |= bool(case and (case.expected or case.expected_calls))
        self.calls_tools |= bool(case and case.expected_calls)
        if case is None or case.expected_calls or not 0 < len(case.expected.strip()) <= MAX_LABEL_LENGTH:
            self._are_short = False
        if case is None or not self._are_short or len(self._spellings) > MAX_LABELS:
            self._are_short = False
            self._spellings.clear()
            return
        if self._count == 1:
            cells = [cell for name, cell in case.record.items() if column_name(name) in LABELS]
            self._has_label_column = any(label_key(str(cell)) == label_key(case.expected) for cell in cells)
        key = label_key(case.expected)
        self._spellings[key][case.expected] += 1
        if len(self._questions[key]) < _ENOUGH_QUESTIONS:
            self._questions[key].add(question)
        if len(self._sample) < _SAMPLED_QUESTIONS and case.messages:
            self._sample.append((label_key(case.messages[-1]["content"]), key))

    def _commonest(self, key: str) -> str:
        counts: Counter[str] = Counter()
        for spelling, count in self._spellings[key].items():
            counts[spelling.strip()] += count
        return max(counts, key=lambda spelling: (counts[spelling], spelling))

    def _look_like_names(self) -> bool:
        """Not quantities, codes, JSON or stock sentences, which may recur and still be a few of many right answers."""
        keys = self._spellings.keys()
        if len(keys) > _MOST_RATINGS and all(map(_NUMBER.fullmatch, keys)):
            return False
        if 2 * sum(bool(_CODE.search(key)) for key in keys) >= len(keys):
            return False
        return not self._are_mostly_free_text()

    def _are_mostly_free_text(self) -> bool:
        return 2 * sum(bool(_FREE_TEXT.search(key)) for key in self._spellings) >= len(self._spellings)

    def _are_copied(self) -> bool:
        """Whether each question holds its own answer and no other, as in extraction. A list of options holds all."""
        answers = {answer for _, answer in self._sample}
        copied = 0
        for question, answer in self._sample:
            if answer in question and not any(other in question for other in answers if other not in answer):
                copied += 1
        return copied >= _MOSTLY_COPIED * len(self._sample) > 0

    def _are_an_open_set(self) -> bool:
        singletons = sum(len(questions) == 1 for questions in self._questions.values())
        allowed = max(_MOST_SINGLETONS * len(self._questions), 1 if len(self._questions) > _FEW_ANSWERS else 0)
        return singletons > allowed or self._are_copied()

    def _most_answers_recur(self) -> bool:
        few = _FEW_NAMED_LABELS if self._has_label_column else _FEW_ANSWERS
        needed = 2 if len(self._spellings) <= few else _ENOUGH_QUESTIONS
        recurring = sum(len(self._questions[key]) >= needed for key in self._spellings)
        return 2 * recurring >= len(self._spellings) > 0

    def _could_be_labels(self) -> bool:
        if not self._most_answers_recur() or has_contact_details(self._spellings):
            return False
        return self._has_label_column or (self._look_like_names() and not self._are_an_open_set())

    @property
    def labels(self) -> list[str] | None:
        """The distinct answers, if they are classes. Other answers are the user's data, and are never stored."""
        return self.choices if len(self._spellings) > 1 and self._could_be_labels() else None

    @property
    def choices(self) -> list[str] | None:
        """The distinct answers, if they are few or repeat: for a user who says that they are labels."""
        if not 0 < len(self._spellings) <= min(MAX_LABELS, max(_FEW_CHOICES, self._count // 2)):
            return None
        return sorted(map(self._commonest, self._spellings))

    @property
    def are_classes(self) -> bool:
        """Labels, or the cells of a label column that has too few rows of each to tell."""
        if self.labels is not None:
            return True
        are_names = not (has_contact_details(self._spellings) or self._are_mostly_free_text())
        return self._has_label_column and self.choices is not None and are_names

    def are_mostly_among(self, labels: Collection[str]) -> bool:
        known = self._spellings.keys() & set(map(label_key, labels))
        return 2 * len(known) >= len(self._spellings) > 0

    def labels_after(self, earlier: Collection[str] | None) -> list[str] | None:
        """The labels of a model that knew the `earlier` ones, once it has also learned these answers."""
        if not earlier or has_contact_details(self._spellings):
            return self.labels
        if not (self.are_mostly_among(earlier) or self.are_classes or self._could_be_labels()):
            return None
        kept = [label for label in earlier if label_key(label) not in self._spellings]
        return sorted([*kept, *map(self._commonest, self._spellings)])

    def respellings(self, trained: Collection[str] | None) -> dict[str, str]:
        """For each label that is spelled otherwise, the `trained` spelling, or else its commonest one."""
        trained = trained or ()
        if not (self.are_classes or self.are_mostly_among(trained)):
            return {}
        known = {label_key(label): label for label in trained}
        changes: dict[str, str] = {}
        for key, spellings in self._spellings.items():
            right = known.get(key) or self._commonest(key)
            changes |= {spelling: right for spelling in spellings if spelling != right and spelling not in trained}
        return changes


class LabelTally(AnswerTally):
    """Of answers that are taken for labels, since the model can learn nothing else."""

    def could_be_labels(self, trained: Collection[str] | None) -> bool:
        """False for free text, of which nearly every row has its own."""
        is_few = len(self._spellings) <= max(_FEW_CHOICES, self._count * _MOST_LABELS_A_ROW)
        return bool(self._spellings) and (is_few or self._has_label_column or self.are_mostly_among(trained or ()))

    def _could_be_labels(self) -> bool:
        return True

    @property
    def choices(self) -> list[str] | None:
        return sorted(map(self._commonest, self._spellings)) or None

    @property
    def labels(self) -> list[str] | None:
        return self.choices
