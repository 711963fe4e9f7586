"""A server's life: checked, listening, answering, stopped."""

import contextlib
import importlib.util
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import torch

from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.backends.base import Backend
from lowprec.decoding.engine import LOG_PROB_CHUNK, Engine
from lowprec.decoding.json_grammar import MATCHER_BYTES
from lowprec.decoding.schema_limits import COMPILING_BYTES
from lowprec.errors import ConfigError
from lowprec.models.source import ModelSource
from lowprec.notices import notice
from lowprec.serving.access import Access, open_listener
from lowprec.serving.jobs import JobReader
from lowprec.serving.logprobs import LogprobWriter
from lowprec.serving.settings import ServerConfig
from lowprec.serving.signals import StopSignals
from lowprec.serving.worker import Worker

_EXTRA = ("starlette", "uvicorn", "prometheus_client")
_LOGIT_COPIES = 3  # as they are capped, normalized and sampled


class Server:
    """Making one makes every check. Then, within `with server.listen()`, call `run`. `Server.Config` has the keys."""

    Config: TypeAlias = ServerConfig

    def __init__(self, cfg: ServerConfig, source: ModelSource, device: torch.device, dtype: torch.dtype) -> None:
        cfg.check()
        if not all(map(importlib.util.find_spec, _EXTRA)):
            raise ConfigError(f"serve needs {', '.join(_EXTRA)}. Install them with: pip install 'lowprec[serve]'")
        if cfg.output_dir is not None:
            notice("output_dir is not used: serve writes no files.")
        self._cfg, self.source, self.device, self.dtype = cfg, source, device, dtype
        self._reader = JobReader(cfg, source)
        self._listening: tuple[socket.socket, Access] | None = None
        self._stopping = threading.Event()
        self._signals = StopSignals(self._stopping)

    def facts(self) -> dict[str, Any]:
        """What `tune validate` prints. The peak holds whatever is asked, within the server's limits."""
        places = self._cfg.batch_size + 1  # with the spare one
        # Beside those, the engine holds a cached prefix, and the old copy of a cache that is growing.
        model = self.source.inference_bytes(self.dtype, (places + 2) * self._reader.context)
        logits = _LOGIT_COPIES * max(places, LOG_PROB_CHUNK) * self.source.embedding_rows * torch.float32.itemsize
        requests = self._cfg.max_held_bytes + places * MATCHER_BYTES + COMPILING_BYTES
        return {"parameters": self.source.parameter_count, "peak_memory_bytes": model + logits + requests}

    def load_model(self) -> Backend:
        return load_for_decoding(self.source, self.device, self.dtype)

    @contextlib.contextmanager
    def listen(self) -> Iterator[str]:
        """Claim the port, and give the server's URL. Connections wait until `run` is called."""
        with open_listener(self._cfg.host, self._cfg.port) as listener, self._signals.caught():
            address, port = listener.getsockname()[:2]
            self._listening = listener, (access := Access(self._cfg, address))
            if access.made_key:
                notice(f"host={self._cfg.host} lets in other machines, so clients need this API key: {access.made_key}")
            yield f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"

    def run(self, model: Backend) -> None:
        """Answer until `stop`. Ctrl-C and SIGTERM raise KeyboardInterrupt."""
        from lowprec.serving.api import Api  # these need the extra
        from lowprec.serving.connection import HttpServer
        from lowprec.serving.generating import Generator

        if self._listening is None:
            raise RuntimeError("Call run within `with server.listen()`")
        (listener, access), tokenizer = self._listening, self.source.tokenizer
        worker = Worker(Engine(model, tokenizer, self._cfg.batch_size, chunked_prefill=True))
        endpoints = Generator(self._cfg.model, self._reader, worker, LogprobWriter(tokenizer)).endpoints
        api = Api(self._cfg, access, endpoints)
        http = HttpServer(api, self._cfg.client_timeout)
        with self._signals.deferred(), contextlib.closing(api.monitor), ThreadPoolExecutor(1) as serving:
            # The model keeps this thread, which has loaded it and so has the kernels' pool of threads.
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
