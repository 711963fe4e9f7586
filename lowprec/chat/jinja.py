"""Render a chat template as transformers does, without the seconds that importing it takes."""

import datetime
import functools
import json
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_REASONING = ("reasoning_content", "thinking", "reasoning")  # a message's spellings of it; the first that is set counts


class _Generation(Extension):
    """`{% generation %}` marks an answer for some trainers. Its text stays, and its variables are its own."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Variables(Namespace):
    """Python looks up special attributes on any object, so a template must not be able to plant one."""

    def __init__(self, /, *given: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*given, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


def _new_dict(*given: Any, **named: Any) -> dict[Any, Any]:
    """In place of the class, through whose methods a template could change what it is given."""
    return dict(*given, **named)


_new_dict.fromkeys = dict.fromkeys  # type: ignore[attr-defined]


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


def _as_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own would sort the keys and escape for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=64)
def _compiled(text: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _as_json
    sandbox.globals.update(raise_exception=_refuse, dict=_new_dict, namespace=_Variables)
    sandbox.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    return sandbox.from_string(text)


def _as_data(value: Any) -> Any:
    """Nothing but lists, dicts and scalars, so that a template reaches no other object."""
    if isinstance(value, dict):
        return {key: _as_data(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_data(each) for each in value]
    return value if isinstance(value, str | int | float | None) else f"<{type(value).__name__}>"


def _as_templates_expect(message: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in message.items() if value is not None}
    thoughts = [given[key] for key in _REASONING if key in given]
    return {"thinking": thoughts[0]} | given | {"reasoning_content": thoughts[0]} if thoughts else given


def render(template: str, messages: list[dict[str, Any]], **variables: Any) -> str:
    if not messages:
        raise ValueError("a conversation needs a message")
    variables |= {"messages": [_as_templates_expect(message) for message in messages]}
    return _compiled(template).render({"documents": None} | _as_data(variables))
