"""What a record's columns mean: a conversation, an input and its output, or plain text."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lowprec.data.columns import KNOWN, NAMES, column_name
from lowprec.data.json_files import as_record
from lowprec.data.messages import Message, as_list, as_text, read_messages, with_system
from lowprec.data.spec import DatasetConfig
from lowprec.data.template import fill, template_columns
from lowprec.data.text import Record
from lowprec.errors import ConfigError

# Beside an instruction or a question, these hold the material that it is about, as in Alpaca, Dolly and SQuAD.
_MATERIAL = ("input", "context")
_MOST_NAMED = 20


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[dict] = field(default_factory=list)


Layout = dict[str, tuple[str, ...]]  # role to columns; none where a template gives the role


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


class Layouts:
    """Reads records by the layout that their columns show, so the files of one dataset may differ."""

    def __init__(self, cfg: DatasetConfig) -> None:
        self.cfg = cfg
        self.mapped = {role: column_name(column) for role, column in (cfg.column_map or {}).items()}
        self.templates = cfg.templates
        self.expected = KNOWN.union(self.mapped.values(), *map(template_columns, self.templates.values()))
        self.used: dict[str, None] = {}  # descriptions of the layouts met, in order
        self.ignored: dict[str, None] = {}  # the first few columns that no layout read
        self._last: tuple[tuple[str, ...], Layout] | None = None

    def read(self, record: Record, where: str) -> Iterator[Conversation | str]:
        instances = record.get("instances")
        if not self.templates and "instruction" in record and _is_conversation(instances):  # Self-Instruct
            for instance in instances or ():
                yield self._read(record | as_record(instance, where), where)
        else:
            yield self._read(record, where)

    def _read(self, record: Record, where: str) -> Conversation | str:
        if self._last is None or self._last[0] != tuple(record):
            self._last = tuple(record), self._recognise(list(record), where)
            self._describe(self._last[1], record)
        layout = self._last[1]

        def text(role: str) -> str:
            if role in self.templates:
                return fill(self.templates[role], record, where)
            cells = [as_text(record[column], where, column) for column in layout.get(role, ())]
            return "\n\n".join(cell for cell in cells if cell.strip())

        def turns(role: str, speaker: str) -> list[Message]:
            if layout[role] and (role == "messages" or _is_conversation(record[layout[role][0]])):
                return read_messages(record[layout[role][0]], where, layout[role][0])
            return [{"role": speaker, "content": text(role)}]

        if "text" in layout:
            if self.cfg.system:
                raise ConfigError(f"{where} is plain text, which has no place for a system prompt. Remove system.")
            return text("text")
        if "messages" in layout:
            messages = turns("messages", "")
        else:
            # Only the output is trained, even where the input is a conversation with answers of its own.
            messages = [turn | {"weight": 0} for turn in turns("input", "user")] + turns("output", "assistant")
        tools = record.get("tools")
        listed = as_list(tools, where, "tools") if isinstance(tools, list) or str(tools).startswith("[") else []
        schemas = [tool for tool in listed if isinstance(tool, dict)]
        return Conversation(with_system(messages, self.cfg.system or text("system")), schemas)

    def _describe(self, layout: Layout, record: Record) -> None:
        self.used[", ".join(f"{role}={'+'.join(columns) or 'template'}" for role, columns in layout.items())] = None
        read = {"tools", "instances"}.union(*layout.values(), *map(template_columns, self.templates.values()))
        if len(self.ignored) < _MOST_NAMED:
            self.ignored |= dict.fromkeys(column for column in record if column not in read)

    def _recognise(self, columns: list[str], where: str) -> Layout:
        listing = f"{', '.join(columns):.300}" or "none"
        for role, column in self.mapped.items():
            if column not in columns:
                raise ConfigError(f"{where}: column_map.{role} names {column!r}, but the columns are {listing}.")
        free = [column for column in columns if column not in self.mapped.values()]
        found = {role: [name for name in names if name in free] for role, names in NAMES.items()}
        chosen: Layout = {role: (column,) for role, column in self.mapped.items()} | dict.fromkeys(self.templates, ())

        def pick(role: str) -> tuple[str, ...]:
            if role in chosen:
                return chosen[role]
            material = [name for name in _MATERIAL if role == "input" and name in free and name != found[role][0]]
            if len(rivals := [name for name in found[role] if name not in material]) > 1:
                raise ConfigError(
                    f"{where}: the {role} could be any of the columns {', '.join(rivals)}. "
                    f"Choose one, as in column_map.{role}={rivals[0]} in the dataset's section."
                )
            return (found[role][0], *material)

        asked = chosen.keys() - {"system"}
        has = {role for role in NAMES if found[role] or role in chosen}
        if "text" in asked or (not asked and has - {"system"} == {"text"}):
            if not asked and "role" in columns:
                raise ConfigError(
                    f'{where} is a single message. Put each conversation in one record, as {{"messages": [...]}}; '
                    f"or, to train on it as plain text, set column_map.text={found['text'][0]}."
                )
            return {"text": pick("text")}
        system = {"system": pick("system")} if "system" in has else {}
        if "messages" in asked or (not asked and "messages" in has):
            return system | {"messages": pick("messages")}
        if has >= {"input", "output"}:
            return system | {"input": pick("input"), "output": pick("output")}
        others = iter(name for name in free if name not in (*found["input"], *found["output"]))
        example = " ".join(
            f"dataset.column_map.{role}={shlex.quote(next(others, 'COLUMN'))}"
            for role in ("input", "output")
            if role not in has
        )
        raise ConfigError(
            f"{where}: the columns found ({listing}) are not a known layout. Say which is which, as in {example} "
            "(or column_map.messages, or column_map.text)."
        )
