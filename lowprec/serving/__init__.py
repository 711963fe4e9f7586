"""A model behind OpenAI's API. docs/serve.md describes it."""

from lowprec.serving.server import Server
from lowprec.serving.settings import ServerConfig

__all__ = ["Server", "ServerConfig"]
