"""Refuse a JSON schema that would crash or stall the code that compiles it.

llguidance is native code that recurses and cannot be interrupted. So a schema's size and depth are counted first, and
one whose cost cannot be told from those is compiled once in a child process, under a time limit.
"""

import json
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from lowprec.errors import ConfigError, RunError
from lowprec.json_schema import Schema

MAX_CHARACTERS = 500_000
MAX_DEPTH = 128  # objects and lists within one another, where a $ref counts as its target
MAX_COUNT = 1_000_000  # for minItems, maxLength and the like
MAX_OPTIONAL_KEYS = 1000  # of one object, since each token is tried against all of them
MAX_SECONDS = 5
MAX_BYTES = 128 * 2**20

_COUNTS = ("minItems", "minLength", "minProperties")
_UNIONS = ("anyOf", "oneOf", "allOf")
# These multiply a schema's cost, where other keywords only add to it.
_COSTLY = ("pattern", "patternProperties", "propertyNames", "multipleOf", "allOf", "oneOf", "$ref", "$id", "$anchor")
_SMALL = 10_000  # characters
_TRIALS_AT_ONCE = 2
_TRIALS = threading.BoundedSemaphore(_TRIALS_AT_ONCE)
COMPILING_BYTES = (2 * _TRIALS_AT_ONCE + 1) * MAX_BYTES  # the children with their interpreters, and one in this process


class Busy(RunError):
    """No fault of this schema's."""


def _containers(value: Any, schema: Schema) -> Iterator[Any]:
    inner = list(value.values()) if isinstance(value, dict) else list(value)
    if isinstance(value, dict) and "$ref" in value:
        inner.append(schema.target(value["$ref"]))
    return (each for each in inner if isinstance(each, dict | list | tuple))


def _parts(schema: Schema) -> list[dict]:
    """Every object in it. Raises ConfigError if they nest too deeply; recursion is followed once."""
    heights: dict[int, int] = {}
    found = []

    def height(value: Any, depth: int) -> int:
        if id(value) not in heights and depth <= MAX_DEPTH:
            heights[id(value)] = 0
            found.append(value)
            heights[id(value)] = 1 + max((height(each, depth + 1) for each in _containers(value, schema)), default=0)
        if depth + heights.get(id(value), 1) > MAX_DEPTH:
            raise ConfigError(f"it is over {MAX_DEPTH} levels deep, counting each $ref. Flatten it.")
        return heights[id(value)]

    height(schema.root, 0)
    return [each for each in found if isinstance(each, dict)]


def _check_cycles(schema: Schema, parts: list[dict]) -> None:
    """Recursion must pass through a property or an item. Otherwise no value ever gets to the end of it."""
    cleared: set[int] = set()

    def follow(part: Any, path: tuple[int, ...]) -> None:
        if not isinstance(part, dict) or id(part) in cleared:
            return
        if id(part) in path:
            raise ConfigError("a $ref leads back to itself with no property or item between. Remove that $ref.")
        branches = [each for key in _UNIONS if isinstance(part.get(key), list) for each in part[key]]
        for each in (schema.target(part.get("$ref")), *branches):
            follow(each, (*path, id(part)))
        cleared.add(id(part))

    for part in parts:
        follow(part, ())


def check_size(root: dict[str, Any]) -> bool:
    """Raise ConfigError for a schema beyond a limit. Returns whether it is so plain that it needs no trial."""
    schema = Schema(root)
    parts = _parts(schema)
    try:
        characters = len(json.dumps(root, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError):
        raise ConfigError("it holds a value that is not JSON, such as infinity or half of a character.") from None
    if characters > MAX_CHARACTERS:
        raise ConfigError(f"it has {characters:,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it.")
    for part in parts:
        for key in _COUNTS:
            if isinstance(part.get(key), int | float) and part[key] > MAX_COUNT:
                raise ConfigError(f"{key} is over {MAX_COUNT:,}, which no answer could reach. Lower it.")
        properties, required = part.get("properties"), part.get("required")
        if isinstance(properties, dict):
            optional = len(properties) - (len(required) if isinstance(required, list) else 0)
            if optional > MAX_OPTIONAL_KEYS:
                raise ConfigError(f"an object has over {MAX_OPTIONAL_KEYS:,} optional properties. Split it.")
    _check_cycles(schema, parts)
    return characters <= _SMALL and not any(key in part for part in parts for key in _COSTLY)


def try_compiling(schemas: Sequence[tuple[dict[str, Any], bool]]) -> int:
    """The bytes that a child process needs to compile them, or ConfigError. Each comes with whether it is `lenient`."""
    if not _TRIALS.acquire(timeout=2 * MAX_SECONDS):
        raise Busy("Too many schemas are being compiled. Try again shortly.")
    # The child finds its modules where this process does, and nowhere else.
    program = f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; from {__name__} import _trial; _trial()"
    try:
        trial = subprocess.run(
            [sys.executable, "-I", "-c", program],
            input=json.dumps(schemas).encode(),
            capture_output=True,
            timeout=MAX_SECONDS,
            start_new_session=True,  # so that Ctrl-C is not taken for a crash
        )
    except subprocess.TimeoutExpired:
        raise ConfigError(f"it takes over {MAX_SECONDS} seconds to compile. Simplify it.") from None
    finally:
        _TRIALS.release()
    if trial.returncode:
        cause = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ConfigError(f"compiling it fails: {cause or 'the compiler crashes'!s:.200}")
    return int(trial.stdout)


def _trial() -> None:
    """The child's part. What llguidance merely refuses is left for the parent to find and word."""
    import os
    import time

    import jsonschema  # noqa: F401  (now, so that its memory is not counted as the schema's)
    import psutil

    from lowprec.decoding.json_grammar import compiled, enforceable, in_any_order, in_schema_order
    from lowprec.json_schema import byte_vocabulary

    schemas, process = json.load(sys.stdin), psutil.Process()
    before, deadline = process.memory_info().rss, time.monotonic() + 2 * MAX_SECONDS

    def watch_memory() -> None:
        while process.memory_info().rss <= before + MAX_BYTES:
            if time.monotonic() > deadline:  # the parent has gone
                os._exit(1)
            time.sleep(0.01)
        print(f"it needs over {MAX_BYTES // 2**20} MB. Simplify its patterns and unions.", file=sys.stderr, flush=True)
        os._exit(1)

    threading.Thread(target=watch_memory, daemon=True).start()
    kept = []
    for root, lenient in schemas:
        schema = enforceable(root)
        kept.append(compiled(byte_vocabulary(), f"start: {in_schema_order(schema, lenient)}"))
        if not kept[-1].is_error():
            kept.append(compiled(byte_vocabulary(), in_any_order(schema, "answer", lenient), "start: answer"))
    print(max(process.memory_info().rss - before, 0))
