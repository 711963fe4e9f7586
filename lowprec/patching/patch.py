"""A module's new `forward`, which does not keep that module alive."""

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
