"""Answer over OpenAI's API until Ctrl-C. Only the server's URL goes to stdout."""

from dataclasses import dataclass
from typing import Any

from lowprec import get_device, get_dtype
from lowprec.config import RecipeConfig, announce
from lowprec.models import load_for_decoding, open_model
from lowprec.notices import notice
from lowprec.serving import Server, ServerConfig


@dataclass
class Config(ServerConfig, RecipeConfig):
    pass


def prepare(cfg: Config) -> Server:
    """Make every check that needs no weights."""
    if cfg.output_dir is not None:
        notice("output_dir is not used: serve writes no files.")
    name = cfg.model.removesuffix(f"@{cfg.revision}")  # by which clients ask for it
    return Server(cfg, open_model(cfg.model, cfg.adapter, cfg.trust_remote_code), name, cfg.seed)


def check(cfg: Config) -> dict[str, Any]:
    dtype = get_dtype(cfg.dtype, get_device(cfg.device, decoding=True))
    server = prepare(cfg)
    memory = server.source.inference_bytes(dtype, server.cached_tokens)
    return {"parameters": server.source.parameter_count, "peak_memory_bytes": memory}


def main(cfg: Config) -> dict[str, Any]:
    device = get_device(cfg.device, decoding=True)
    dtype = get_dtype(cfg.dtype, device)
    server = prepare(cfg)
    announce(device, dtype)

    with server.listen() as url:  # first, so that a port that is taken costs no loading
        model = load_for_decoding(server.source, device, dtype)
        notice(f"Give an OpenAI client base_url={url}/v1. Ctrl-C stops the server.")
        print(url, flush=True)
        server.run(model)
    return {"url": url}
