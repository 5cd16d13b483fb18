"""Describes a refusal or a failure once, and writes it in the shape of each API."""

from collections.abc import Mapping
from dataclasses import dataclass

from specserve.gateway.fields import Json
from specserve_client import ClientError, InvalidRequest, RequestTimeout, Unavailable

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


@dataclass
class Problem(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: ClientError, field_names: Mapping[str, str]) -> "Problem":
        """A bad field is named as the caller wrote it."""
        if not isinstance(error, InvalidRequest):
            return cls({Unavailable: 503, RequestTimeout: 504}.get(type(error), 500), str(error))
        field = field_names.get(error.field.partition("[")[0], error.field)
        item, _, key = field.partition("].")
        field = f"{item}].{field_names[key]}" if key in field_names else field
        code = "context_length_exceeded" if "(max_model_len)" in error.cause else None
        return cls(400, str(InvalidRequest(field, error.cause)), field or None, code)

    def for_openai(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error: Json = {"type": kind, "message": self.message}
        if self.param == "thread":  # With this code, the SDK's tool runner goes on without a thread.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}
