"""A server's life: checked, listening, answering, stopped."""

import contextlib
import importlib.util
import signal
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import torch

from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.backends.base import Backend
from lowprec.decoding.engine import Engine
from lowprec.errors import ConfigError
from lowprec.models.source import ModelSource
from lowprec.notices import notice
from lowprec.serving.access import Access, open_listener
from lowprec.serving.jobs import JobReader
from lowprec.serving.logprobs import LogprobWriter
from lowprec.serving.settings import ServerConfig
from lowprec.serving.worker import Worker

_SECONDS_TO_STOP = 2  # for replies that are under way
# Longer than clients keep an idle connection, so that none is closed just as a request is sent on it.
_SECONDS_KEPT_ALIVE = 75


class Server:
    """Making one makes every check. Then, within `with server.listen()`, call `run`. `Server.Config` has the keys."""

    Config: TypeAlias = ServerConfig

    def __init__(self, cfg: ServerConfig, source: ModelSource, device: torch.device, dtype: torch.dtype) -> None:
        cfg.check()
        if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
            raise ConfigError("serve needs starlette and uvicorn. Install them with: pip install 'lowprec[serve]'")
        if cfg.output_dir is not None:
            notice("output_dir is not used: serve writes no files.")
        self._cfg, self.source, self._name, self.device, self.dtype = cfg, source, cfg.model, device, dtype
        self._reader = JobReader(cfg, source, cfg.model, cfg.seed)
        self._listening: tuple[socket.socket, Access] | None = None
        self._stopping = threading.Event()

    def facts(self) -> dict[str, Any]:
        """What `tune validate` prints. The engine may keep one sequence beside its batch."""
        memory = self.source.inference_bytes(self.dtype, (self._cfg.batch_size + 1) * self._reader.context)
        return {"parameters": self.source.parameter_count, "peak_memory_bytes": memory}

    def load_model(self) -> Backend:
        return load_for_decoding(self.source, self.device, self.dtype)

    @contextlib.contextmanager
    def listen(self) -> Iterator[str]:
        """Claim the port, and give the server's URL. Connections wait until `run` is called."""
        with open_listener(self._cfg.host, self._cfg.port) as listener:
            address, port = listener.getsockname()[:2]
            self._listening = listener, (access := Access(self._cfg, address))
            if access.made_key:
                notice(f"host={self._cfg.host} lets in other machines, so clients need this API key: {access.made_key}")
            yield f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"

    def run(self, model: Backend) -> None:
        """Answer until `stop`. Ctrl-C and SIGTERM raise KeyboardInterrupt."""
        import uvicorn  # these need the extra

        from lowprec.serving.api import Api

        if self._listening is None:
            raise RuntimeError("Call run within `with server.listen()`")
        (listener, access), tokenizer = self._listening, self.source.tokenizer
        worker = Worker(Engine(model, tokenizer, self._cfg.batch_size))
        with ThreadPoolExecutor(1) as reading, ThreadPoolExecutor(1) as serving, _interrupted_by_sigterm():
            api = Api(self._cfg, self._name, access, self._reader, reading, worker, LogprobWriter(tokenizer))
            quiet = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
            patience = {"timeout_keep_alive": _SECONDS_KEPT_ALIVE, "timeout_graceful_shutdown": _SECONDS_TO_STOP}
            http = uvicorn.Server(uvicorn.Config(api, **quiet, **patience))  # type: ignore[arg-type]
            # The engine keeps this thread, which has loaded the model and so has the kernels' pool of threads.
            served = serving.submit(http.run, [listener])
            served.add_done_callback(lambda _: self.stop())
            try:
                worker.run(self._stopping)
            finally:
                http.should_exit = True
            served.result()

    def stop(self) -> None:
        """From any thread. Answers that are under way end in an error."""
        self._stopping.set()


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield
