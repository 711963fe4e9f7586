"""What makes llama.cpp and Ollama ask a model as lowprec does: its prompt, its sampling and its constraint."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowprec.chat.patches import jinja_literal
from lowprec.chat.reasoning import switches_left_off, thinks
from lowprec.data.column_templates import input_frame
from lowprec.shell import quoted
from lowprec.training_info.answer_defaults import answer_defaults
from lowprec.training_info.info import TrainingInfo

GRAMMAR_FILE, SCHEMA_FILE = "answer.gbnf", "answer_schema.json"
_GGUF_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_GGUF_KEYS |= {"repetition_penalty": "penalty_repeat"}
_UNFILTERED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}  # both runtimes filter unless they are told not to

_BEGINS, _ENDS = "{# How lowprec trained this model to be asked. #}\n", "{# The chat template starts here. #}\n"
_PRELUDE = re.compile(rf"\A{re.escape(_BEGINS)}.*?^{re.escape(_ENDS)}", re.DOTALL | re.MULTILINE)
_SYSTEM = """\
{{%- if messages and messages[0].role not in ['system', 'developer'] %}}
  {{%- set messages = [{{'role': 'system', 'content': {system} }}] + messages %}}
{{%- endif %}}
"""
_FRAME = """\
{{%- set framed = namespace(messages=[]) %}}
{{%- for message in messages %}}
  {{%- if message.role == 'user' and message.content is string
      and not (message.content.startswith({before}) and message.content.endswith({after})) %}}
    {{%- set message = {{'role': 'user', 'content': {before} ~ message.content ~ {after} }} %}}
  {{%- endif %}}
  {{%- set framed.messages = framed.messages + [message] %}}
{{%- endfor %}}
{{%- set messages = framed.messages %}}
"""


@dataclass(frozen=True)
class Presets:
    system: str | None = None
    frame: tuple[str, str] | None = None  # the input template's text before and after a user's message
    switches: dict[str, Any] = field(default_factory=dict)  # for thinking, which llama-server would turn on
    sampling: dict[str, Any] = field(default_factory=lambda: {"temperature": 0.0, "repetition_penalty": 1.0})
    stop: list[str] = field(default_factory=list)
    choices: list[str] | None = None
    json_schema: dict[str, Any] | None = None

    @classmethod
    def of(cls, tokenizer: Any, generation_config: Any, info: TrainingInfo) -> "Presets":
        keys = answer_defaults(tokenizer, generation_config, info)
        sampling = cls().sampling | (_UNFILTERED if keys.get("temperature") else {})
        sampling |= {key: keys[key] for key in _GGUF_KEYS if keys.get(key) is not None}
        frame = input_frame(info.template.get("input"))
        choices = {("labels",): info.labels, ("any",): None}.get(tuple(keys.get("choices") or ()), keys.get("choices"))
        reasons = thinks(tokenizer, info.template_args)  # their grammars would leave no room for that
        stop = keys.get("stop") or []
        return cls(
            info.system,
            frame if frame and any(frame) else None,
            switches_left_off(tokenizer, info.template_args) if info.longest_answer else {},
            sampling,
            [stop] if isinstance(stop, str) else list(stop),
            None if reasons else choices,
            None if reasons else keys.get("json_schema"),
        )

    def metadata(self) -> dict[str, Any]:
        values = {key: int(value) if key == "top_k" else float(value) for key, value in self.sampling.items()}
        return {f"general.sampling.{_GGUF_KEYS[key]}": value for key, value in values.items()}

    def before_template(self) -> str:
        """Jinja to put before the chat template. lowprec itself takes it off again, and goes by the training info."""
        lines = [f"{{%- set {name} = {jinja_literal(value)} %}}\n" for name, value in self.switches.items()]
        if self.frame:
            lines.append(_FRAME.format(before=jinja_literal(self.frame[0]), after=jinja_literal(self.frame[1])))
        if self.system:
            lines.append(_SYSTEM.format(system=jinja_literal(self.system)))
        return "".join([_BEGINS, *lines, _ENDS]) if lines else ""

    def write_constraint(self, folder: Path) -> None:
        """A GGUF has no place for one, so it goes into a file for llama.cpp's command line."""
        for name in (GRAMMAR_FILE, SCHEMA_FILE):
            (folder / name).unlink(missing_ok=True)
        if self.choices:
            alternatives = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in self.choices)
            (folder / GRAMMAR_FILE).write_text(f'root ::= " "? ({alternatives})\n', encoding="utf-8")
        elif self.json_schema is not None:
            (folder / SCHEMA_FILE).write_text(json.dumps(self.json_schema, indent=1) + "\n", encoding="utf-8")


def without_presets(template: str) -> str:
    return _PRELUDE.sub("", template)


def read_sampling(metadata: dict[str, Any]) -> dict[str, Any]:
    """A file's sampling settings, by the names of transformers' GenerationConfig."""
    stated = {key: metadata.get(f"general.sampling.{name}") for key, name in _GGUF_KEYS.items()}
    keys = {key: round(value, 6) for key, value in stated.items() if isinstance(value, int | float) and value >= 0}
    return keys | {"do_sample": True} if keys.get("temperature") else {}


def llama_server_command(folder: Path) -> str:
    """The command that serves the model in `folder`, under any constraint that is saved beside it."""
    words = ["llama-server", "-m", str(folder / "model.gguf")]
    for name, flag in ((GRAMMAR_FILE, "--grammar-file"), (SCHEMA_FILE, "--json-schema-file")):
        if (folder / name).is_file():
            words += [flag, str(folder / name)]
    return " ".join(map(quoted, words))
