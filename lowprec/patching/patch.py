"""A module's new `forward`, which does not keep that module alive."""

import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


class Patch:
    """Calls `function(module, *settings, *args, **kwargs)`.

    It is stored on its module. With a strong reference back, a model's weights would outlive its last use until the
    cycle collector next ran. `function` is a top-level one, so that a patched model can still be copied and pickled.
    """

    def __init__(self, function: Callable[..., Any], module: nn.Module, *settings: Any) -> None:
        self.function, self.settings = function, settings
        self._module = weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self._module(), *self.settings, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Patch, (self.function, self._module(), *self.settings)

    def hold(self) -> None:
        """Keep the module alive after all, as a bound method would."""
        self._held = self._module()


def patch_of(module: nn.Module) -> Patch | None:
    forward = module.__dict__.get("forward")
    return forward if isinstance(forward, Patch) else None


def stock_forward(kind: type[nn.Module]) -> Any:
    return inspect.unwrap(kind.forward)


def names_used(kind: type[nn.Module]) -> set[str]:
    """The functions and other names of its own file that a class's `forward` uses."""
    code = getattr(forward := stock_forward(kind), "__code__", None)
    return set(code.co_names) & forward.__globals__.keys() if code else set()


def with_names(function: Any, names: dict[str, Any]) -> Callable[..., Any]:
    """A copy of `function` that finds these under their names, in place of what its file has."""
    scope = function.__globals__ | names
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
