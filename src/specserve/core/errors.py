"""Defines errors that are meant for the user. Each has a one-line message that names the cause."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any


class SpecserveError(Exception):
    """This base class is raised as it is for a fault on the server's side."""


class ConfigError(SpecserveError, ValueError):
    """A setting, a file or the machine keeps a command from starting."""


class InvalidRequest(SpecserveError, ValueError):
    """A request has a bad value. `field` names it, and is empty if no single field is at fault."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(field, cause)
        self.field, self.cause = field, cause

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}" if self.field else self.cause


class Unavailable(SpecserveError):
    """The server cannot take the request now. It may be sent again."""


class DeadlineExceeded(SpecserveError):
    """A request ran out of time."""


def one_line(error: BaseException) -> str:
    """Returns a library's error as one line, to be part of one of ours."""
    return " ".join(str(error).split()) or type(error).__name__


def did_you_mean(name: str, known: Iterable[str]) -> str:
    close = get_close_matches(name, list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def explain(problem: Mapping[str, Any], known: Iterable[str]) -> str:
    return str(invalid_request(problem, known))


def invalid_request(problem: Mapping[str, Any], known: Iterable[str] = ()) -> InvalidRequest:
    """Converts one of pydantic's error records. `known` holds the keys that a typo may have meant."""
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
    if isinstance(inner := problem.get("ctx", {}).get("error"), InvalidRequest):
        return InvalidRequest(f"{key}.{inner.field}".strip("."), inner.cause)
    if problem["type"] == "extra_forbidden":
        cause = "unknown key" + did_you_mean(str(problem["loc"][-1]), known)
    elif problem["type"] == "value_error":
        cause = str(inner)
    elif problem["type"] == "missing":
        cause = "is required"
    else:
        cause = f"{problem['msg'].removeprefix('Input ')}, not {problem['input']!r:.60}"
    return InvalidRequest(key, cause)
