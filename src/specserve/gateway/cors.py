"""Lets the web pages of listed origins call the gateway from a browser."""

from collections.abc import Iterable

from aiohttp import web

_PREFLIGHT_SECONDS = 600


class Cors:
    def __init__(self, origins: Iterable[str]) -> None:
        self._origins = {origin.lower().removesuffix("/") for origin in origins}

    def allows(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin", "").lower()
        return bool(origin) and origin.isascii() and not self._origins.isdisjoint({origin, "*"})

    def preflight(self, request: web.Request) -> web.Response | None:
        """Answers the question that a browser asks before a request. The question never has the key."""
        if request.method != "OPTIONS" or not self.allows(request):
            return None
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": asked if asked.isascii() else "",
            "Access-Control-Allow-Private-Network": "true",
            "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    async def label(self, request: web.Request, response: web.StreamResponse) -> None:
        """Runs before any response is sent, so that a page can read streams and errors too."""
        if self._origins:
            response.headers["Vary"] = "Origin"
        if self.allows(request):
            response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
