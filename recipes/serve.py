"""Answer over OpenAI's API until Ctrl-C. Only the server's URL goes to stdout."""

from dataclasses import dataclass
from typing import Any

from lowprec import get_device, get_dtype
from lowprec.config import announce
from lowprec.models import open_model
from lowprec.notices import notice
from lowprec.serving import Server


@dataclass
class Config(Server.Config):
    """The keys of `serve`. Add your own here."""


def prepare(cfg: Config) -> Server:
    """Open the model, and make every check that needs no weights."""
    device = get_device(cfg.device, decoding=True)
    dtype = get_dtype(cfg.dtype, device)
    source = open_model(cfg.model, cfg.adapter, cfg.trust_remote_code)
    return Server(cfg, source, device, dtype)


def check(cfg: Config) -> dict[str, Any]:
    return prepare(cfg).facts()


def main(cfg: Config) -> dict[str, Any]:
    server = prepare(cfg)
    announce(server.device, server.dtype)

    with server.listen() as url:  # first, so that a port that is taken costs no loading
        model = server.load_model()
        notice(f"Give an OpenAI client base_url={url}/v1. Ctrl-C stops the server.")
        print(url, flush=True)
        server.run(model)
    return {"url": url}
