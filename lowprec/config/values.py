"""Check a value against the type that its field declares, with pydantic, be it typed or from a program."""

import contextlib
import enum
import functools
import json
import math
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from lowprec.config.yaml_text import Unquoted
from lowprec.errors import ConfigError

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


@functools.cache
def _validator(kind: Any) -> Any:
    from pydantic import TypeAdapter  # only now, so that commands that check nothing start sooner

    return TypeAdapter(kind)


def convert(value: Any, kind: Any, key: str) -> Any:
    """`value`, from YAML or the command line, as a `kind`."""
    is_null = isinstance(value, Unquoted) and value in NULLS and not is_text(kind)
    if types.NoneType in alternatives(kind) and (value is None or is_null):
        return None
    with contextlib.suppress(ValueError, OverflowError):
        return _validator(_as_typed(kind)).validate_python(value)
    if value is None or value == "":
        raise ConfigError(f"{key} has no value. Give it {accepted(kind)}, or leave it out (~{key}) for its default.")
    advice = " In YAML, put text that holds a colon or brackets in quotes." if is_text(kind) else ""
    raise ConfigError(f"{key} must be {accepted(kind)}, not {value!r:.80}.{advice}")


def check_type(value: Any, kind: Any, key: str) -> None:
    """Refuse a program's value that is not a `kind` already."""
    try:
        _validator(kind).validate_python(value, strict=True)
    except ValueError:
        raise ConfigError(f"{key} must be {accepted(kind)}, not {value!r:.40}.") from None


def from_json(kind: Any, value: Any) -> Any:
    """A stored JSON value as the dataclass `kind`, or a ValueError. Keys that have no field are passed over."""
    return _validator(kind).validate_json(json.dumps(value), strict=True)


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


@functools.cache
def _as_typed(kind: Any) -> Any:
    """`kind`, annotated to take values as people type them: `a,b` for a list, `1e3`, a choice in any letter case."""
    from pydantic import BeforeValidator, Field

    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind in (types.NoneType, ...):
        return kind
    if len(options := alternatives(kind)) > 1:
        # Text is a union's last resort, so that `bool | str` reads `true` as a flag.
        ordered = sorted(options, key=lambda option: (option in (str, Path), option is bool, option is float))
        union = typing.Union[tuple(map(_as_typed, ordered))]  # type: ignore[valid-type]  # noqa: UP007
        is_optional = len(options) == 2 and types.NoneType in options
        return union if is_optional else Annotated[union, Field(union_mode="left_to_right")]
    if kind is Any:
        return Annotated[Any, BeforeValidator(guess)]
    if origin is dict:
        return origin[tuple(map(_as_typed, arguments or (str, Any)))]
    if origin is Sequence:  # one text is taken whole, commas and all
        whole = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
        return Annotated[_as_typed(list[arguments[0]]), whole]  # type: ignore[valid-type]
    if origin in (list, tuple):
        items = arguments or {list: (Any,), tuple: (Any, ...)}[origin]
        return Annotated[origin[tuple(map(_as_typed, items))], BeforeValidator(_split_at_commas)]
    return Annotated[kind, BeforeValidator(lambda value: _scalar(value, kind))]


def _split_at_commas(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [Unquoted(item.strip()) for item in value.strip("()").split(",") if item.strip()]


def _scalar(value: Any, kind: Any) -> Any:
    if value is None or isinstance(value, list | tuple | dict):
        raise ValueError("it is not one value")
    if kind in (str, Path):
        return str(value)
    text = str(value).strip().lower()
    if kind is float or (kind is int and not text.lstrip("+-").isdigit()):
        if math.isnan(number := float(text.replace(".inf", "inf"))):
            raise ValueError("it is not a number")
        return number
    return {name.lower(): choice for name, choice in _choices(kind).items()}.get(text, text)
