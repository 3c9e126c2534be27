"""Error responses in the format of OpenAI's API, and the JSON encoding of all responses."""

import json
from typing import Any

from starlette.responses import Response

LONGEST_MESSAGE = 600  # A message may quote the request, so it is cut to this many characters.
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def to_json(content: Any) -> str:
    """Encode as ASCII JSON, so that no text can end a line of an event stream or fail to encode."""
    return _ENCODER.encode(content)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(to_json(content), status, _HEADERS.get(status), "application/json")


class ApiError(Exception):
    """An error for the client, with its HTTP status. `param` names the field of the body that caused it."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        if len(message) > LONGEST_MESSAGE:
            message = f"{message[: LONGEST_MESSAGE // 2]} ... {message[-LONGEST_MESSAGE // 2 :]}"
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status)


def model_failed() -> ApiError:
    return ApiError(503, "the model has failed; see the server's log")
