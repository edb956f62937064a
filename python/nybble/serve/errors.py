"""Errors as OpenAI's clients expect them."""

import logging
import traceback

from aiohttp import web

from nybble._core import Error

_TYPES = {401: "authentication_error", 403: "permission_error"}
_log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.type = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"message": message, "type": self.type, "param": param, "code": code}}

    def response(self) -> web.Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
        return web.json_response(self.body, status=self.status, headers=headers.get(self.status))


def as_api_error(error: Exception) -> ApiError:
    """The library's errors are the request's fault. Any other is the server's, and is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Error):
        return ApiError(str(error))
    if isinstance(error, UnicodeError):
        return ApiError("the request holds text that is not valid Unicode")
    if isinstance(error, RecursionError):
        return ApiError("the request is nested too deeply")
    _log.error("A request failed: %s", "".join(traceback.format_exception(error)))
    return ApiError(f"internal error ({type(error).__name__}); see the server's log", 500)
