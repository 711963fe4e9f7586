"""The Modelfile from which `ollama create` makes a model of a GGUF file."""

import re
import shlex
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from lowprec.errors import ConfigError
from lowprec.notices import notice


def write_modelfile(folder: Path, tokenizer: Any, stop_ids: list[int], system: str | None) -> Path:
    """Write `Modelfile` for the `model.gguf` in `folder`, with the chat template, stop tokens and `system` prompt."""
    template = _go_template(tokenizer) if tokenizer.chat_template else f"{_PLAIN_SYSTEM}{{{{ .Prompt }}}}"
    lines = ["FROM ./model.gguf"]
    if template is None:
        notice("The chat template has no equivalent in Ollama's syntax, so the Modelfile leaves it to Ollama.")
    else:
        lines.append(f'TEMPLATE """{template}"""')
    lines += system_line(system)
    # One that cannot be quoted is left out: Ollama stops at the GGUF's own stop tokens too.
    stops = [tokenizer.decode([index]) for index in stop_ids]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.strip() and stop.isprintable() and '"' not in stop]
    lines.append("PARAMETER repeat_penalty 1")  # none, as in `generate`
    path = folder / "Modelfile"
    path.write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")
    return path


def ollama_command(folder: Path) -> str:
    return shlex.join(["ollama", "create", "my-model", "-f", str(folder / "Modelfile")])


def system_line(system: str | None) -> list[str]:
    """The SYSTEM instruction, if there is a prompt. A Modelfile has no escapes, so some text cannot go in one."""
    if not system:
        return []
    text = system.replace("\r\n", "\n")
    unprintable = (f"U+{ord(char):04X}" for char in text if not char.isprintable() and char not in "\n\t")
    if culprit := '"""' if '"""' in text else next(unprintable, None):
        raise ConfigError(f"system holds {culprit}, which an Ollama Modelfile cannot carry. Remove it.")
    return [f'SYSTEM """{text}"""']


_PLAIN_SYSTEM = "{{ if .System }}{{ .System }}\n\n{{ end }}"


def _literal(text: str) -> str:
    """`text` as a Go template prints it, with nothing left that could open an action or end the quotes around it."""
    if not re.search(r'[{}"]', text) and text.replace("\n", "").isprintable():
        return text
    plain = (char if char.isprintable() and char not in '{}"\\' else f"\\U{ord(char):08x}" for char in text)
    return '{{ "' + "".join(plain) + '" }}'


def _go_template(tokenizer: Any) -> str | None:
    """Find the text around each turn by rendering marked conversations; None if the turns are not that regular."""

    def around(*roles: str) -> list[str]:
        messages = [{"role": role, "content": "TEXTMARK"} for role in roles]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        if tokenizer.bos_token and tokenizer.encode("a")[0] == tokenizer.bos_token_id:
            text = text.removeprefix(tokenizer.bos_token)  # Ollama adds it
        return [_literal(part) for part in text.split("TEXTMARK")]

    try:
        opening, prompt = around("user")
        first, to_answer, to_user, last = around("user", "assistant", "user")
    except (TemplateError, ValueError):
        return None
    if (first, last) != (opening, prompt):
        return None
    try:
        before, after, _ = around("system", "user")
        if around("system", "user", "assistant", "user") != [before, after, to_answer, to_user, prompt]:
            return None  # Mistral's moves the system prompt to the last question
        start = ["{{ if .System }}", before, "{{ .System }}", after, "{{ else }}", opening, "{{ end }}"]
    except (TemplateError, ValueError):  # it has no system role, as Gemma 2's has none
        start = [opening, _PLAIN_SYSTEM]
    turns = [
        '{{ $last := "none" }}{{ range .Messages }}{{ if ne .Role "system" }}',
        *('{{ if eq $last "user" }}', to_answer, '{{ else if eq $last "assistant" }}', to_user, "{{ end }}"),
        "{{ .Content }}{{ $last = .Role }}{{ end }}{{ end }}",
        *('{{ if ne $last "assistant" }}', prompt, "{{ end }}"),
    ]
    return "".join(start + turns)
