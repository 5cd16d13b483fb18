"""Explains a command's failure when its `--url` is the OpenAI API's port, and not one of Triton's."""

import json
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit


def wrong_port(url: str) -> str:
    """Asks for a route of Triton's. The OpenAI API refuses it with an error object, even without its key."""
    with suppress(OSError, HTTPException, ValueError, TypeError, LookupError):
        parts = urlsplit(url if "://" in url else f"//{url}")
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        with closing(kind(parts.netloc, timeout=2)) as connection:
            connection.request("GET", f"{parts.path.rstrip('/')}/v2/health/live")
            if json.loads(connection.getresponse().read(4096))["error"]["message"]:
                return (
                    f"--url: {url} serves OpenAI's API, and this command needs Triton's; give the gRPC or "
                    f"HTTP address that `specserve serve` printed, by default {parts.hostname}:8001"
                )
    return ""
