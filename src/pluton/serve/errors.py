"""HTTP errors in OpenAI's format."""

import logging
from dataclasses import dataclass
from typing import Any

from pluton.core.errors import RunError, UserError

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_MESSAGE_LENGTH = 1000  # some messages quote the request


@dataclass
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @staticmethod
    def from_exception(error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, UserError):
            return ApiError(400, str(error))
        logging.getLogger("uvicorn.error").error("A request failed.", exc_info=error)
        return ApiError(500, str(error) if isinstance(error, RunError) else "The server failed.")

    def to_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _ERROR_TYPES.get(self.status)
        return {
            "error": {
                "message": self.message[:_MAX_MESSAGE_LENGTH],
                "type": kind or "invalid_request_error",
                "param": self.param,
                "code": self.code,
            }
        }
