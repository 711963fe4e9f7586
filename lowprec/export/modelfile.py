"""The Modelfile from which `ollama create` makes a model of a GGUF file."""

from pathlib import Path
from typing import Any

from lowprec.errors import ConfigError
from lowprec.export.go_template import PLAIN_SYSTEM, go_template, writes_tools
from lowprec.gguf.presets import Presets
from lowprec.notices import notice
from lowprec.shell import quoted

_OLLAMA_NAMES = {"repetition_penalty": "repeat_penalty"}


def _template(tokenizer: Any, frame: tuple[str, str] | None) -> str | None:
    if not tokenizer.chat_template:
        return PLAIN_SYSTEM + "{{ .Prompt }}"
    has_tools = writes_tools(tokenizer)
    if has_tools and (template := go_template(tokenizer, True, frame)):
        return template
    template = go_template(tokenizer, False, frame)
    if template is None:
        notice("The chat template has no equivalent in Ollama's syntax, so the Modelfile leaves it to Ollama.")
    elif has_tools:
        notice("The Modelfile has no tools, as Ollama's syntax cannot write this model's. llama-server --jinja can.")
    return template


def write_modelfile(
    folder: Path, tokenizer: Any, stop_ids: list[int], system: str | None, presets: Presets | None = None
) -> Path:
    """Write `Modelfile` for the `model.gguf` in `folder`, with the chat template, stop tokens and `system` prompt."""
    lines, presets = ["FROM ./model.gguf"], presets or Presets()
    if template := _template(tokenizer, presets.frame):
        lines.append(f'TEMPLATE """{template}"""')
    lines += system_line(system)
    # One that cannot be quoted is left out: Ollama stops at the GGUF's own stop tokens too.
    stops = [tokenizer.decode([index]) for index in stop_ids] + presets.stop
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.strip() and stop.isprintable() and '"' not in stop]
    lines += [f"PARAMETER {_OLLAMA_NAMES.get(key, key)} {value:g}" for key, value in presets.sampling.items()]
    presets.write_constraint(folder)
    path = folder / "Modelfile"
    path.write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")
    return path


def ollama_command(folder: Path) -> str:
    """The command that installs the model in `folder`."""
    return f"ollama create my-model -f {quoted(str(folder / 'Modelfile'))}"


def system_line(system: str | None) -> list[str]:
    """The SYSTEM instruction, if there is a prompt. A Modelfile has no escapes, so some text cannot go in one."""
    if not system:
        return []
    text = system.replace("\r\n", "\n")
    unprintable = (f"U+{ord(char):04X}" for char in text if not char.isprintable() and char not in "\n\t")
    if culprit := '"""' if '"""' in text else next(unprintable, None):
        raise ConfigError(f"system holds {culprit}, which an Ollama Modelfile cannot carry. Remove it.")
    return [f'SYSTEM """{text}"""']
