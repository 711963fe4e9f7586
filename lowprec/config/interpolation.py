"""`${...}` in config values, resolved by OmegaConf."""

import re
from collections.abc import Callable
from typing import Any

from lowprec.config.schema import Key, Tree
from lowprec.config.yaml_text import Unquoted
from lowprec.errors import ConfigError

MAX_EXPANSION = 4096


def escape(text: str) -> str:
    """What OmegaConf resolves to `text`."""
    return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", text)


def map_text(value: Any, key: Key, change: Callable[[str, Key, tuple], Any], path: tuple = ()) -> Any:
    """A copy of a tree with `change(text, its key, its path)` in place of each string."""
    if isinstance(value, dict):
        return {name: map_text(v, key.child(name) or Key(Any), change, (*path, name)) for name, v in value.items()}
    if isinstance(value, list):
        return [map_text(item, key, change, (*path, index)) for index, item in enumerate(value)]
    return change(value, key, path) if isinstance(value, str) else value


def _without_nulls(tree: Any) -> Any:
    """A reference to an unset key is then an error, where it would have been the text "None"."""
    return {k: _without_nulls(v) for k, v in tree.items() if v is not None} if isinstance(tree, dict) else tree


def interpolate(given: Tree, context: Tree, root: Key) -> Tree:
    """`given` with its references resolved against `context`, which is `given` plus the defaults."""
    expansion, references = 1, 0

    def protect(text: str, key: Key, path: tuple) -> str:
        nonlocal expansion, references
        count = 0 if key.verbatim else text.count("${")
        references += count
        expansion *= max(count, 1)  # bounds a chain of values that each repeat the one before
        return escape(text) if key.verbatim else str(text)

    protected = _without_nulls(map_text(context, root, protect))
    if not references:
        return given
    if expansion > MAX_EXPANSION:
        raise ConfigError(f"The config's ${{...}} references could expand over {MAX_EXPANSION}-fold. Use fewer.")

    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    def refusal(name: str, error: Exception) -> ConfigError:
        cause = str(error).partition("\n")[0]
        return ConfigError(f"Cannot resolve {name}: {cause}. Set what it refers to, or write \\${{ for a plain ${{.")

    try:
        resolver = OmegaConf.create(protected, flags={"allow_objects": True})
    except (OmegaConfBaseException, RecursionError) as error:
        raise refusal(getattr(error, "full_key", None) or "the config", error) from None

    def resolve(text: str, key: Key, path: tuple) -> Any:
        if key.verbatim or "${" not in text:
            return text
        try:
            node: Any = resolver
            for step in path:
                node = node[step]
            if OmegaConf.is_config(node):
                node = OmegaConf.to_container(node, resolve=True)
        except (OmegaConfBaseException, RecursionError) as error:
            raise refusal(".".join(map(str, path)), error) from None
        return map_text(node, key, lambda found, *_: Unquoted(found))

    return map_text(given, root, resolve)
