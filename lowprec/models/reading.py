"""Report a file that cannot be read as the user's mistake."""

import contextlib
from collections.abc import Iterator

from lowprec.errors import ConfigError

NEEDS_TRUST = "needs to run Python code that comes with it. Read that code, then pass trust_remote_code=true."


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Report a library's failure to read a user's file as a ConfigError. They raise every type, `Exception` too."""
    try:
        yield
    except (ConfigError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ConfigError(f"{what} {NEEDS_TRUST}") from error
        cause = " ".join(str(error).split())[:200]
        if isinstance(error, KeyError) and " " not in cause:  # a bare name
            cause = f"it lacks {cause}"
        if isinstance(error, ImportError):
            raise ConfigError(f"{what} needs a library that is not installed: {cause}") from error
        raise ConfigError(
            f"Cannot read {what}: it is incomplete or corrupt ({cause}). Download or write it again."
        ) from error
