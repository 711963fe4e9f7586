"""The Modelfile from which `ollama create` makes a model of a GGUF file."""

import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from lowprec.models.source import ModelSource
from lowprec.models.stops import stop_tokens
from lowprec.notices import notice


def write_modelfile(folder: Path, source: ModelSource, system: str | None = None) -> Path:
    """Write `Modelfile` for the `model.gguf` in `folder`, with the chat template, stop tokens and `system` prompt."""
    tokenizer = source.tokenizer
    template = _go_template(tokenizer, system) if tokenizer.chat_template else "{{ .Prompt }}"
    lines = ["FROM ./model.gguf"]
    if template is None:
        notice("The chat template has no equivalent in Ollama's syntax, so the Modelfile leaves it to Ollama.")
    else:
        lines.append(f'TEMPLATE """{template}"""')
    # Ollama has no escapes here, and stops at the file's own stop tokens anyway.
    stops = [tokenizer.decode([index]) for index in stop_tokens(tokenizer, source.generation_config)]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.strip() and stop.isprintable() and '"' not in stop]
    lines.append("PARAMETER repeat_penalty 1")  # as in `generate`
    path = folder / "Modelfile"
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def _literal(text: str) -> str:
    """`text` as a Go template prints it, with nothing left that could open an action or close the Modelfile's quotes."""
    if not re.search(r'[{}"]', text) and text.replace("\n", "").isprintable():
        return text
    plain = (char if char.isprintable() and char not in '{}"\\' else f"\\U{ord(char):08x}" for char in text)
    return '{{ "' + "".join(plain) + '" }}'


def _go_template(tokenizer: Any, system: str | None) -> str | None:
    """Find the text around each turn by rendering marked conversations; None if the turns are not that regular."""

    def render(*turns: str, system: str | None) -> str:
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(turns)]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        adds_bos = tokenizer.bos_token and tokenizer.encode("a")[0] == tokenizer.bos_token_id
        return text.removeprefix(tokenizer.bos_token) if adds_bos else text  # Ollama then adds it

    try:
        opening, prompt = render("USERMARK", system=system).split("USERMARK")
        first, to_answer, to_user, last = re.split(
            "USERMARK|ANSWERMARK", render("USERMARK", "ANSWERMARK", "USERMARK", system=system)
        )
    except (TemplateError, ValueError):
        return None
    if (first, last) != (opening, prompt):
        return None
    start = _literal(opening)
    try:
        before, after = render("USERMARK", system="SYSTEMMARK").removesuffix(f"USERMARK{prompt}").split("SYSTEMMARK")
        start = (
            "{{ if .System }}"
            + _literal(before)
            + "{{ .System }}"
            + _literal(after)
            + "{{ else }}"
            + start
            + "{{ end }}"
        )
    except (TemplateError, ValueError):  # such as Gemma 2's, which takes no system prompt
        start += "{{ if .System }}{{ .System }}\n\n{{ end }}"
    return (
        start
        + '{{ $last := "" }}{{ range .Messages }}{{ if ne .Role "system" }}'
        + '{{ if eq $last "user" }}' + _literal(to_answer) + '{{ else if eq $last "assistant" }}' + _literal(to_user)
        + "{{ end }}{{ .Content }}{{ $last = .Role }}{{ end }}{{ end }}"
        + '{{ if ne $last "assistant" }}' + _literal(prompt) + "{{ end }}"
    )  # fmt: skip
