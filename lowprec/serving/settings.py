"""The keys of a server."""

import math
from dataclasses import dataclass

from lowprec.config.common import RecipeConfig
from lowprec.config.schema import setting
from lowprec.decoding.generation import Generation
from lowprec.errors import ConfigError

_HIGHEST_PORT = 65535
_USUAL_CONTEXT = 8192
PARSED_BYTES = 30  # of memory at the most, for each byte of a body


@dataclass
class ServerConfig(Generation, RecipeConfig):
    """The keys of `serve`. Those of `Generation` are the requests' defaults."""

    host: str = setting("127.0.0.1", "The address to listen on", common=True)
    port: int = setting(8000, "The port; 0 picks a free one", common=True)
    api_key: str | None = setting(None, "The key that clients must send; none for no key", common=True, secret=True)
    allowed_hosts: list[str] | None = setting(None, "More names by which the server may be called")
    batch_size: int = setting(16, "Answers written at once")
    max_queue: int = setting(256, "Answers that may wait beyond those")
    max_context: int | None = setting(None, "The most tokens of a prompt and its answer")
    max_body_bytes: int = setting(2_000_000, "The largest request")
    max_held_bytes: int = setting(1_000_000_000, "Memory for all requests' bodies, grammars and replies")
    client_timeout: float = setting(30.0, "Seconds until a client that stops sending or reading is dropped")
    system: str | None = setting(None, "A system prompt for chats that have none", verbatim=True)
    as_trained: bool = setting(True, "Ask a fine-tune as it was trained")

    def check(self) -> None:
        if not self.host.strip():
            raise ConfigError("host is empty. Give 127.0.0.1 for this machine alone, or 0.0.0.0 for every network.")
        if not 0 <= self.port <= _HIGHEST_PORT:
            raise ConfigError(f"port must be from 1 to {_HIGHEST_PORT}, or 0 for any free one, not {self.port}.")
        if (key := self.api_key) is not None and not (key.split() == [key] and key.isascii() and key.isprintable()):
            raise ConfigError("api_key travels in a header, so it must be ASCII, with no spaces, and not empty.")
        for name, least in {"batch_size": 1, "max_queue": 0, "max_context": 2, "max_body_bytes": 1}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise ConfigError(f"{name} must be at least {least}, not {value}.")
        if self.max_held_bytes < (least := 2 * PARSED_BYTES * self.max_body_bytes):
            raise ConfigError(f"max_body_bytes={self.max_body_bytes} needs max_held_bytes of at least {least}.")
        if not 0 < self.client_timeout < math.inf:
            raise ConfigError(f"client_timeout must be a positive number of seconds, not {self.client_timeout}.")

    def context(self, models_own: int | None) -> int:
        """The most tokens that a prompt and its answer may have together."""
        if self.max_context and models_own and self.max_context > models_own:
            raise ConfigError(f"max_context={self.max_context} is beyond the model's {models_own:,} tokens. Lower it.")
        return self.max_context or min(models_own or _USUAL_CONTEXT, _USUAL_CONTEXT)
