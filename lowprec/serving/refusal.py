"""An error, as OpenAI's clients expect to be told of one."""

import traceback
from http import HTTPStatus
from typing import Any

from lowprec.decoding.schema_limits import Busy
from lowprec.errors import ConfigError, RunError
from lowprec.notices import notice

STOPPING = "The server is stopping. Try again once it is back."
_TYPES = {HTTPStatus.UNAUTHORIZED: "authentication_error", HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error"}


class Refusal(RunError):
    """Ends one request. `param` is the field at fault, and `code` a name for programs to go by."""

    def __init__(
        self,
        message: str,
        status: HTTPStatus = HTTPStatus.BAD_REQUEST,
        param: str | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_refusal(error: Exception) -> Refusal:
    """What a client is told of any error. One that was not foreseen goes to the log."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ConfigError):
        return Refusal(str(error))
    if isinstance(error, Busy):
        return Refusal(str(error), HTTPStatus.TOO_MANY_REQUESTS, code="rate_limit_exceeded")
    if isinstance(error, RunError):
        return Refusal(str(error), HTTPStatus.INTERNAL_SERVER_ERROR)
    if isinstance(error, RecursionError):
        return Refusal("The body is nested too deeply.")
    notice(f"A request failed:\n{''.join(traceback.format_exception(error))}")
    return Refusal("The request failed. The server's log has the cause.", HTTPStatus.INTERNAL_SERVER_ERROR)
