"""A server's life: checked, listening, answering, stopped."""

import contextlib
import importlib.util
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeAlias

import torch

from lowprec.errors import ConfigError
from lowprec.models.encoder_source import AnyEncoder
from lowprec.models.source import ModelSource
from lowprec.notices import notice
from lowprec.serving.access import Access, open_listener
from lowprec.serving.settings import ServerConfig
from lowprec.serving.signals import StopSignals

_EXTRA = ("starlette", "uvicorn", "prometheus_client")


class _Service(Protocol):
    """What serving one kind of model takes. Making one checks the keys."""

    def peak_bytes(self, dtype: torch.dtype) -> int:
        """Beside `max_held_bytes`."""

    def load(self, device: torch.device, dtype: torch.dtype) -> Any: ...

    def start(self, model: Any) -> tuple[dict[str, Any], Callable[[threading.Event], None]]:
        """The endpoints by their paths, and the loop that runs the model until the event is set."""


def _service(cfg: ServerConfig, source: Any) -> _Service:
    from lowprec.serving.encoding import EncoderService  # these need the extra
    from lowprec.serving.generating import LanguageService

    by_kind: dict[str, Callable[..., _Service]] = {"causal_lm": LanguageService, "encoder": EncoderService}
    return by_kind[source.kind](cfg, source)


class Server:
    """Making one makes every check. Then, within `with server.listen()`, call `run`. `Server.Config` has the keys."""

    Config: TypeAlias = ServerConfig

    def __init__(
        self, cfg: ServerConfig, source: ModelSource | AnyEncoder, device: torch.device, dtype: torch.dtype
    ) -> None:
        cfg.check()
        if not all(map(importlib.util.find_spec, _EXTRA)):
            raise ConfigError(f"serve needs {', '.join(_EXTRA)}. Install them with: pip install 'lowprec[serve]'")
        if cfg.output_dir is not None:
            notice("output_dir is not used: serve writes no files.")
        self._cfg, self.source, self.device, self.dtype = cfg, source, device, dtype
        self._service = _service(cfg, source)
        self._listening: tuple[socket.socket, Access] | None = None
        self._stopping = threading.Event()
        self._signals = StopSignals(self._stopping)

    def facts(self) -> dict[str, Any]:
        """What `tune validate` prints. The peak holds whatever is asked, within the server's limits."""
        peak = self._service.peak_bytes(self.dtype) + self._cfg.max_held_bytes
        return {"parameters": self.source.parameter_count, "peak_memory_bytes": peak}

    def load_model(self) -> Any:
        return self._service.load(self.device, self.dtype)

    @contextlib.contextmanager
    def listen(self) -> Iterator[str]:
        """Claim the port, and give the server's URL. Connections wait until `run` is called."""
        with open_listener(self._cfg.host, self._cfg.port) as listener, self._signals.caught():
            address, port = listener.getsockname()[:2]
            self._listening = listener, (access := Access(self._cfg, address))
            if access.made_key:
                notice(f"host={self._cfg.host} lets in other machines, so clients need this API key: {access.made_key}")
            yield f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"

    def run(self, model: Any) -> None:
        """Answer until `stop`. Ctrl-C and SIGTERM raise KeyboardInterrupt."""
        from lowprec.serving.api import Api  # these need the extra
        from lowprec.serving.connection import HttpServer

        if self._listening is None:
            raise RuntimeError("Call run within `with server.listen()`")
        (listener, access), (endpoints, run_model) = self._listening, self._service.start(model)
        api = Api(self._cfg, access, endpoints)
        http = HttpServer(api, self._cfg.client_timeout)
        with self._signals.deferred(), contextlib.closing(api.monitor), ThreadPoolExecutor(1) as serving:
            # The model keeps this thread, which has loaded it and so has the kernels' pool of threads.
            served = serving.submit(http.run, [listener])
            served.add_done_callback(lambda _: self.stop())
            try:
                run_model(self._stopping)
            finally:
                http.should_exit = True
            served.result()

    def stop(self) -> None:
        """From any thread. Answers that are under way end in an error."""
        self._stopping.set()
