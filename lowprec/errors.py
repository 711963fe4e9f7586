"""The two failures that reach a user as one short message instead of a traceback."""


class ConfigError(ValueError):
    """A mistake in the user's input. The message gives the cause and the remedy; `tune` exits with 2."""


class RunError(RuntimeError):
    """A foreseen failure during a run, such as a full disk or a NaN loss; `tune` exits with 1."""


class OpenAgain(ConfigError):
    """A model's downloaded weights show that it was opened wrongly. Nothing is written yet, so a run starts over."""
