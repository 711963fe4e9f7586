"""Where a server listens, and whose requests it takes."""

import contextlib
import hmac
import ipaddress
import secrets
import socket
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import urlsplit

from lowprec.errors import ConfigError
from lowprec.serving.refusal import Refusal
from lowprec.serving.settings import ServerConfig

NO_KEY = "none"
# A container calls its host by these. No site can own them, since .internal is not a public domain.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")
_BACKLOG = 2048  # connections that the system holds until they are accepted


def open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(
            f"Cannot listen on host={host} port={port}: {cause}. Choose another; port=0 picks a free one."
        ) from None
    # Connections inherit this. Without it, a reply's body waits 40 ms for its header to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")


def _host_name(url: str) -> str:
    with contextlib.suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


class Access:
    """The rules of a server that listens on `address`.

    Any web page can have its visitor's browser call a port on loopback. The browser then names the page's site, in
    Origin or, if the site points its own name at this machine, in Host. So neither may be foreign.
    """

    def __init__(self, cfg: ServerConfig, address: str) -> None:
        self.made_key = secrets.token_urlsafe(24) if cfg.api_key is None and not is_loopback(address) else None
        self._key = self.made_key or (None if (cfg.api_key or "").lower() == NO_KEY else cfg.api_key)
        self._own_names = {
            _host_name(name if "//" in name else f"//{name}")
            for name in (cfg.host, *_CONTAINER_HOSTS, *(cfg.allowed_hosts or ()))
        } - {""}
        self._checks_names = is_loopback(address) or bool(cfg.allowed_hosts)

    def _is_own(self, name: str) -> bool:
        return is_loopback(name) or name in self._own_names

    def cors_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Those that let a page read the reply, if it comes from an origin that is allowed."""
        if not self._is_own(_host_name(origin := headers.get("origin", ""))):
            return {}
        return {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": headers.get("access-control-request-headers", "authorization"),
            "Vary": "Origin",
        }

    def check_names(self, headers: Mapping[str, str]) -> None:
        names = {"Host": _host_name("//" + headers.get("host", ""))}
        names |= {"Origin": _host_name(headers["origin"])} if "origin" in headers else {}
        for header, name in names.items():
            if self._checks_names and not self._is_own(name):
                message = f"This server takes no requests whose {header} is {name!r:.80}. allowed_hosts can add names."
                raise Refusal(message, HTTPStatus.FORBIDDEN)

    def check_key(self, headers: Mapping[str, str]) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._key.encode())
        ):
            message = "The API key is missing or wrong. Send it in a header, as Authorization: Bearer KEY."
            raise Refusal(message, HTTPStatus.UNAUTHORIZED, code="invalid_api_key")
