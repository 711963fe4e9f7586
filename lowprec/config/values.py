"""Convert a value, as a user typed it, to the type that its field declares."""

import contextlib
import enum
import math
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lowprec.config.yaml_text import Unquoted
from lowprec.errors import ConfigError

_FLAGS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}
NULLS = ("null", "Null", "NULL", "None", "none", "~", "")


def alternatives(kind: Any) -> tuple[Any, ...]:
    """The members of a union, or the type itself."""
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def is_text(kind: Any) -> bool:
    return all(option in (str, Path, types.NoneType) for option in alternatives(kind))


def accepted(kind: Any) -> str:
    """What a key of that type takes, in words."""
    return " or ".join(_describe(option) for option in alternatives(kind) if option is not types.NoneType)


def convert(value: Any, kind: Any, key: str) -> Any:
    """`value` as a `kind`. Text is a union's last resort, so `bool | str` reads `true` as a flag."""
    options = [option for option in alternatives(kind) if option is not types.NoneType]
    optional = types.NoneType in alternatives(kind)
    if optional and (value is None or (isinstance(value, Unquoted) and value in NULLS and not is_text(kind))):
        return None
    for option in sorted(options, key=lambda option: (option in (str, Path), option is bool, option is float)):
        with contextlib.suppress(ValueError, OverflowError):
            return _convert(value, option, key)
    wanted = accepted(kind)
    if value is None or value == "":
        raise ConfigError(f"{key} has no value. Give it {wanted}, or leave it out (~{key}) for its default.")
    advice = " In YAML, put text that holds a colon or brackets in quotes." if is_text(kind) else ""
    raise ConfigError(f"{key} must be {wanted}, not {value!r:.80}.{advice}")


def guess(value: Any) -> Any:
    """The value of a field that declares no type: unquoted numbers and flags are converted."""
    if isinstance(value, dict):
        return {key: guess(item) for key, item in value.items()}
    if isinstance(value, list):
        return [guess(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(value)
    return {"true": True, "false": False, "null": None}.get(value.lower(), str(value))


def _choices(kind: Any) -> dict[str, Any]:
    if typing.get_origin(kind) is typing.Literal:
        return {str(choice): choice for choice in typing.get_args(kind)}
    return dict(kind.__members__) if isinstance(kind, enum.EnumMeta) else {}


def _describe(kind: Any) -> str:
    if choices := _choices(kind):
        return f"one of {', '.join(choices)}"
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (list, tuple, Sequence):
        size = f" of {len(arguments)}" if origin is tuple and arguments and ... not in arguments else ""
        return f"a [list]{size}" + (f", each {_describe(arguments[0])}" if arguments else "")
    return _NOUNS.get(origin, "a mapping of `key: value`" if origin is dict else str(kind))


def _convert(value: Any, kind: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any:
        return guess(value)
    if origin is Sequence:  # a list, or one item that is taken whole, commas and all
        return _convert([value] if isinstance(value, str) else value, list[arguments[0]], key)  # type: ignore[valid-type]
    if origin in (list, tuple):
        if isinstance(value, str):
            value = [Unquoted(item.strip()) for item in value.strip("()").split(",") if item.strip()]
        if not isinstance(value, list | tuple):
            raise ValueError
        fixed = origin is tuple and arguments and ... not in arguments
        kinds = arguments if fixed else (arguments or (Any,))[:1] * len(value)
        return origin(convert(item, of, key) for item, of in zip(value, kinds, strict=True))
    if origin is dict and isinstance(value, dict):
        key_kind, of = arguments or (str, Any)
        return {convert(name, key_kind, key): convert(item, of, key) for name, item in value.items()}
    if value is None or isinstance(value, list | tuple | dict):
        raise ValueError
    if kind in (str, Path):
        return kind(str(value))
    text = str(value).strip().lower()
    if kind is float and not math.isnan(number := float(text.replace(".inf", "inf"))):
        return number
    if kind is int:
        with contextlib.suppress(ValueError):
            return int(text)
        if float(text).is_integer():
            return int(float(text))
    choices = _FLAGS if kind is bool else {name.lower(): choice for name, choice in _choices(kind).items()}
    if text in choices:
        return choices[text]
    raise ValueError
