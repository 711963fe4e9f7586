import contextlib
import threading

import openai
import pytest
import torch

from lowprec.models import open_model
from lowprec.serving import Server
from lowprec.serving.settings import ServerConfig
from tests import tiny_models


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    return open_model(tiny_models.build("llama", tmp_path_factory.mktemp("served")))


@contextlib.contextmanager
def serving(source, model=None, **keys):
    """OpenAI's client, for a server on a free port of loopback."""
    cfg = ServerConfig(model="tiny", port=0, **{"max_new_tokens": 12} | keys)
    server = Server(cfg, source, torch.device("cpu"), torch.float16)
    model = model or server.load_model()
    with server.listen() as url:
        (thread := threading.Thread(target=server.run, args=[model])).start()
        direct = openai.DefaultHttpxClient(trust_env=False)
        try:
            key = keys.get("api_key", "none")
            with openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=direct) as client:
                yield client
        finally:
            server.stop()
            thread.join()


@pytest.fixture(scope="package")
def client(source):
    with serving(source, batch_size=4) as client:
        yield client
