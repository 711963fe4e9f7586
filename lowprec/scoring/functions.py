"""A user's function for scoring or rewarding answers: FILE.py:FUNCTION, in our form or in TRL's."""

import asyncio
import copy
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lowprec.data.cases import Case
from lowprec.decoding.answers import Answer
from lowprec.errors import ConfigError
from lowprec.storage import file_digest

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_MODULES: dict[tuple[Path, str], types.ModuleType] = {}  # by file and digest


def import_file(path: Path) -> types.ModuleType:
    """The file as a module that pickle can find, as a process pool needs. It is run again only if it has changed."""
    digest = file_digest(path)
    if str(path.parent) not in sys.path:  # last, so that a neighbour is importable but shadows no library
        sys.path.append(str(path.parent))
    if module := _MODULES.get((path, digest)):
        sys.modules[module.__name__] = module
        return module
    module = types.ModuleType(path.stem if _is_imported_by_its_name(path) else f"lowprec_function_{digest[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[module.__name__]
        raise
    _MODULES[path, digest] = module
    return module


def _is_imported_by_its_name(path: Path) -> bool:
    """A worker that starts afresh, as on macOS and Windows, can find the module only so."""
    if path.stem in sys.modules:
        return getattr(sys.modules[path.stem], "__file__", None) == str(path)
    importlib.invalidate_caches()
    found = None if "." in path.stem else importlib.util.find_spec(path.stem)
    return found is not None and found.origin == str(path)


def has_trl_form(function: Callable[..., Any]) -> bool:
    """As `f(prompts, completions, **columns)`, which is given every answer of a step at once."""
    parameters = inspect.signature(function).parameters
    only_keywords = [each.kind for each in parameters.values()] == [inspect.Parameter.VAR_KEYWORD]
    return only_keywords or (
        "record" not in parameters and not parameters.keys().isdisjoint({"prompts", "completions"})
    )


class TrlFunction:
    """Calls a function as TRL's GRPOTrainer does."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function = name, function
        parameters = inspect.signature(function).parameters.values()
        self._takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
        self._named = [each.name for each in parameters if each.kind in _NAMED]
        self._required = [each.name for each in parameters if each.kind in _NAMED and each.default is each.empty]

    def check(self, given: Collection[str]) -> None:
        """`given` names the data's columns, and whatever else each call will have."""
        if missing := [name for name in self._required if name not in ("prompts", "completions", *given)]:
            raise ConfigError(
                f"{self._name} takes {missing[0]}, which is no column of the data. It can take prompts, completions, "
                f"{', '.join(map(str, given))}."
            )

    def __call__(self, answers: Sequence[Answer], cases: Sequence[Case], **more: Any) -> list[Any]:
        """A score or None for each answer. A row that lacks a column has None in it."""
        columns = {column for case in cases for column in case.record} | set(self._required)
        arguments = {str(column): [case.record.get(column) for case in cases] for column in columns}
        arguments["prompts"] = [_prompt(case) for case in cases]
        arguments["completions"] = [_completion(answer, case) for answer, case in zip(answers, cases, strict=True)]
        arguments = copy.deepcopy(arguments) | more
        scores = self._function(
            **{key: each for key, each in arguments.items() if self._takes_any or key in self._named}
        )
        if inspect.iscoroutine(scores):
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has an event loop already
                scores = thread.submit(asyncio.run, scores).result()
        if not hasattr(scores, "__len__") or len(scores) != len(answers):
            raise ValueError(f"it gave {scores!r:.60} for {len(answers)} answer(s), and must give a score for each")
        return list(scores)


def _is_conversation(case: Case) -> bool:
    """TRL gives messages where the data has messages, and text where it has text."""
    lists = (value for value in case.record.values() if isinstance(value, list) and value)
    return any(isinstance(first, dict) and ("role" in first or "from" in first) for first, *_ in lists)


def _prompt(case: Case) -> Any:
    return case.messages if _is_conversation(case) else case.messages[-1]["content"]


def _completion(answer: Answer, case: Case) -> Any:
    if not _is_conversation(case):
        return answer.whole
    if answer.tool_calls:
        return [{"role": "assistant", "content": answer.before_text + answer.content, "tool_calls": answer.tool_calls}]
    return [{"role": "assistant", "content": answer.whole}]
