"""A port may be used by whoever has the API key, or without one, by anybody but a web page."""

import hmac
import os
import re
from ipaddress import ip_address

from aiohttp import web
from yarl import URL

from specserve.core.config import API_KEY_VARIABLE
from specserve.core.errors import ConfigError, InvalidRequest

NO_KEY = "the API key is missing or wrong"

# No public name server answers for these, so a page cannot point one at this machine.
_PRIVATE_ENDINGS = (".localhost", ".local", ".internal")


def read_api_key(flag: str | None) -> str:
    key = flag or os.environ.get(API_KEY_VARIABLE, "")
    if not re.fullmatch("([!-~]([ -~]*[!-~])?)?", key):  # A header can carry only these, in gRPC too.
        raise ConfigError("the API key should be printable ASCII, with no space or line break at either end")
    return key


def has_key(authorization: str, api_key: str) -> bool:
    scheme, _, key = authorization.partition(" ")
    is_right = hmac.compare_digest(key.encode(errors="replace"), api_key.encode())
    return not api_key or (is_right and scheme.lower() == "bearer")


def web_page_refusal(request: web.Request) -> InvalidRequest | None:
    """Returns an error if a web page seems to have sent the request.

    A browser names the page in `Origin` on every POST. A page whose own name resolves to a loopback address
    needs no `Origin` to GET, but then that name is in `Host`.
    """
    host = request.headers.get("Host", "localhost")
    origin = request.headers.get("Origin", "")
    is_own = _is_private(host) and origin == f"http://{host}"
    if origin.lower().startswith(("http:", "https:", "file:", "null")) and not is_own:
        return InvalidRequest("Origin", f"a web page ({origin:.100}) may not use a server without an API key")
    local = request.transport.get_extra_info("sockname") if request.transport else None
    if local and ip_address(local[0]).is_loopback and not _is_private(host):
        cause = f"{host:.100} is not a name of this loopback server; use localhost, or set an API key"
        return InvalidRequest("Host", cause)
    return None


def _is_private(host: str) -> bool:
    try:
        name = URL(f"//{host}").host or ""
    except ValueError:
        return False
    try:
        ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_ENDINGS)
    return True
