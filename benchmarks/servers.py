"""lowprec's server, llama-server and Ollama, each started on a free port of 127.0.0.1, and stopped again."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_SECONDS_TO_START = 120


def post(url: str, body: dict) -> dict:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with _DIRECT.open(request, timeout=300) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        raise RuntimeError(f"{url}: {error.read().decode()}") from None


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _serving(command: list[str], ready: str, log: Path, environment: dict | None = None) -> Iterator[None]:
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=environment) as server:
        try:
            deadline = time.monotonic() + _SECONDS_TO_START
            while True:
                with contextlib.suppress(OSError), _DIRECT.open(ready, timeout=5):
                    break
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


@contextlib.contextmanager
def lowprec_server(model: str, *keys: str, tree: Path | None = None) -> Iterator[tuple[str, int]]:
    """The URL of `tune run serve`, and its process id. `tree` is another checkout to run."""
    command = [sys.executable, "-m", "lowprec", "run", "serve", f"model={model}", "port=0", *keys]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, cwd=tree) as server,
    ):
        try:
            if not (url := server.stdout.readline().strip()):
                log.seek(0)
                raise RuntimeError(f"The server did not start:\n{log.read()[-2000:]}")
            yield url, server.pid
        finally:
            server.terminate()


@contextlib.contextmanager
def llama_server(model: Path, folder: Path, *options: object) -> Iterator[str]:
    """The URL of a server for `model`, which uses the GGUF's own template. The log goes in `folder`."""
    url = f"http://127.0.0.1:{(port := _free_port())}"
    command = ["llama-server", "--jinja", "-m", str(model), "-c", "1024", "-t", "1", *map(str, options)]
    with _serving([*command, "--host", "127.0.0.1", "--port", str(port)], f"{url}/health", folder / "llama-server.log"):
        yield url


class Ollama:
    """An Ollama that keeps its models and its log in `folder`, apart from the user's own."""

    def __init__(self, folder: Path) -> None:
        self.url, self._home = f"http://127.0.0.1:{_free_port()}", folder / "ollama"
        self._home.mkdir(exist_ok=True)
        own = {"HOME": str(self._home), "OLLAMA_MODELS": str(self._home / "models"), "OLLAMA_HOST": self.url}
        self._environment = os.environ | own | {"OLLAMA_NO_CLOUD": "1"}

    def serving(self) -> contextlib.AbstractContextManager[None]:
        return _serving(["ollama", "serve"], self.url, self._home / "log", self._environment)

    def create(self, name: str, modelfile: Path) -> None:
        command = ["ollama", "create", name, "-f", str(modelfile)]
        subprocess.run(command, env=self._environment, check=True, capture_output=True)
