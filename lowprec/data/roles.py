"""Which of a record's columns is the conversation, the input, the output, the system prompt or the text."""

import re
from dataclasses import dataclass

from lowprec.data.column_templates import template_columns
from lowprec.data.config import DatasetConfig
from lowprec.data.preferences import Pair, find_pair, pair_refusal
from lowprec.data.summary import Summary
from lowprec.errors import ConfigError
from lowprec.readers.columns import KNOWN, LABELS, NAMES, PAIRS, column_name
from lowprec.readers.text import Record

# Beside an instruction or a question, these hold the material that it is about, as in Alpaca, Dolly and SQuAD.
MATERIAL = ("input", "context")
ROW_NUMBER = re.compile(r"(.*[\W_])?(id|idx|index|uuid)")  # the name of a column that nothing is learned from

Roles = dict[str, tuple[str, ...]]  # role to columns; none where a template gives the role


@dataclass(frozen=True)
class Reading:
    """How to read the records that have one list of columns."""

    columns: tuple[str, ...]
    roles: Roles
    unread: list[str]
    pair: Pair | None


class UnknownLayout(ConfigError):
    """The columns' names do not say which is the question and which the answer."""

    def __init__(self, message: str, free: list[str], known: dict[str, str]) -> None:
        super().__init__(message)
        self.free, self.known = free, known  # the columns that have no role; the roles that have a column


class RoleFinder:
    """Gives columns their roles: as the dataset section says, and otherwise by their names."""

    def __init__(self, cfg: DatasetConfig, summary: Summary) -> None:
        self._summary, self._templates = summary, cfg.templates
        self._mapped = {role: column_name(column) for role, column in (cfg.column_map or {}).items()}
        self._templated = set().union(*map(template_columns, self._templates.values()))
        self.expected = KNOWN.union(LABELS, PAIRS, PAIRS.values(), self._mapped.values(), self._templated)
        self.chosen_by_user = (self._mapped.keys() | self._templates.keys()) - {"system"}

    def reading(self, record: Record, where: str) -> Reading:
        """How to read `record` and all with its columns."""
        columns = list(record)
        pair = find_pair(columns)
        try:
            roles = self._recognise(columns, where, self._mapped | self._known_pair(columns))
        except ConfigError:
            if pair and not self.chosen_by_user:
                raise pair_refusal(pair, record, where) from None
            raise
        if pair:
            targets = [column for role in ("output", "messages", "text") for column in roles.get(role, ())]
            if pair.rejected in (*targets, *template_columns(self._templates.get("output", ""))):
                raise pair_refusal(pair, record, where)
        described = ", ".join(f"{role}={'+'.join(names) or 'template'}" for role, names in roles.items())
        self._summary.readings[described] = None
        if len(roles.get("input", ())) == 1 and not self._summary.text_columns:
            self._summary.text_columns = {role: roles[role][0] for role in ("input", "pair") if role in roles}
        read = self._templated.union(*roles.values())
        return Reading(tuple(columns), roles, [column for column in columns if column not in read], pair)

    def _known_pair(self, columns: list[str]) -> dict[str, str]:
        """Two texts that go together by their names, as in SNLI and GLUE, unless the user has chosen the input."""
        if self.chosen_by_user - {"output"}:
            return {}
        found = [names for names in PAIRS.items() if set(names) <= set(columns) - set(self._mapped.values())]
        has_answer = "output" in self.chosen_by_user or not {*LABELS, *NAMES["output"]}.isdisjoint(columns)
        return {"input": found[0][0], "pair": found[0][1]} if found and has_answer else {}

    def _classified(self, text: tuple[str, ...], labels: list[str], where: str) -> Roles:
        if len(labels) > 1:
            raise ConfigError(
                f"{where}: the label could be any of the columns {', '.join(labels)}. Choose one, as in "
                f"dataset.column_map.output={labels[0]}; or, for plain text, set dataset.column_map.text={text[0]}."
            )
        if text and text[0] in NAMES["text"]:
            self._summary.advice[
                f"The model learns {labels[0]} from {text[0]}. To train on {text[0]} as plain text instead, set "
                f"column_map.text={text[0]} in the dataset's section."
            ] = None
        return {"input": text, "output": (labels[0],)}

    def _recognise(self, columns: list[str], where: str, mapped: dict[str, str]) -> Roles:
        listing = f"{', '.join(columns):.300}" or "none"
        for role, column in mapped.items():
            if column not in columns:
                raise ConfigError(f"{where}: column_map.{role} names {column!r}, but the columns are {listing}.")
        second: Roles = {"pair": (mapped["pair"],)} if "pair" in mapped else {}
        return self._roles(columns, where, mapped, listing) | second

    def _roles(self, columns: list[str], where: str, mapped: dict[str, str], listing: str) -> Roles:
        free = [column for column in columns if column not in mapped.values()]
        found = {role: [name for name in names if name in free] for role, names in NAMES.items()}
        chosen: Roles = {role: (column,) for role, column in mapped.items()} | dict.fromkeys(self._templates, ())
        asked = chosen.keys() - {"system"}
        if "output" in asked:  # then a conversation or a text can only be what it answers
            found["input"] = found["input"] or found["messages"] or found["text"]

        def pick(role: str) -> tuple[str, ...]:
            if role in chosen:
                return chosen[role]
            material = [name for name in MATERIAL if role == "input" and name in free and name != found[role][0]]
            if len(rivals := [name for name in found[role] if name not in material]) > 1:
                raise ConfigError(
                    f"{where}: the {role} could be any of the columns {', '.join(rivals)}. "
                    f"Choose one, as in column_map.{role}={rivals[0]} in the dataset's section."
                )
            return (found[role][0], *material)

        has = {role for role in NAMES if found[role] or role in chosen}
        labels = [column for column in free if column in LABELS]
        if "text" in asked:
            return {"text": pick("text")}
        if not asked and has - {"system"} == {"text"}:
            if "role" in columns:
                raise ConfigError(
                    f'{where} is a single message. Put each conversation in one record, as {{"messages": [...]}}; '
                    f"or, to train on it as plain text, set column_map.text={found['text'][0]}."
                )
            if not labels:
                return {"text": pick("text")}
        system = {"system": pick("system")} if "system" in has else {}
        if "messages" in asked or (not asked and "messages" in has):
            return system | {"messages": pick("messages")}
        if "input" not in has and has >= {"text", "output"}:
            return system | {"input": pick("text"), "output": pick("output")}
        if has >= {"input", "output"}:
            return system | {"input": pick("input"), "output": pick("output")}
        if labels and "output" not in has and not find_pair(columns):
            others = [column for column in free if column not in (*labels, *found["system"])]
            if has & {"input", "text"}:
                return system | self._classified(pick("input" if "input" in has else "text"), labels, where)
            if len(others) == 1 and not ROW_NUMBER.fullmatch(others[0]):
                return system | self._classified((others[0],), labels, where)
        known = {role: (*chosen.get(role, ()), *found[role], "")[0] for role in has & {"input", "output"}}
        unused = [name for name in free if name not in (*found["input"], *found["output"], *found["system"])]
        raise UnknownLayout(f"{where}: the columns found ({listing}) are not a known layout.", unused, known)
