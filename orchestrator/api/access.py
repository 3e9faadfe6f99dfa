"""Who may call what. On loopback with no API key set, only changes need a key; otherwise all but the probes do."""

import hmac
import ipaddress
from enum import Enum, auto

from aiohttp import web
from yarl import URL

from baton import keys
from baton.errors import Unauthorized


class Level(Enum):
    OPEN = auto()
    API = auto()
    METRICS = auto()
    ADMIN = auto()
    CONTROL = auto()
    """Needs its key even where the others need none."""


OPENED_BY = {
    Level.API: (keys.API_KEY, keys.ADMIN_KEY),
    Level.METRICS: (keys.METRICS_KEY, keys.ADMIN_KEY),
    Level.ADMIN: (keys.ADMIN_KEY,),
    Level.CONTROL: (keys.ADMIN_KEY,),
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def needed_variables(hostname: str) -> tuple[str, ...]:
    needed = keys.given_keys(keys.API_KEY) or not is_loopback(hostname)
    return (keys.API_KEY, keys.METRICS_KEY, keys.ADMIN_KEY) if needed else (keys.ADMIN_KEY,)


class Access:
    def __init__(self, hostname: str) -> None:
        self._keys = {variable: keys.needed_keys(variable) for variable in needed_variables(hostname)}

    def check(self, request: web.Request, level: Level) -> None:
        if level is Level.OPEN:
            return
        if keys.API_KEY not in self._keys:
            _refuse_outsiders(request)
            if level is not Level.CONTROL:
                return
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        given = [request.headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""]
        valid = [key.encode() for variable in OPENED_BY[level] for key in self._keys[variable]]
        if not any(hmac.compare_digest(each.encode(errors="replace"), key) for each in given for key in valid):
            problem = f"this route needs {' or '.join(OPENED_BY[level])}, as `Authorization: Bearer` or `x-api-key`"
            raise Unauthorized(problem, code="invalid_api_key")


def _refuse_outsiders(request: web.Request) -> None:
    """A proxy, or a web page in the user's browser, would open a keyless server to people beyond this machine."""
    headers = request.headers
    forwarded = any(name in headers for name in ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP"))
    try:
        local = is_loopback(URL(f"http://{request.host}").host or "")
    except ValueError:
        local = False
    if forwarded or not local or headers.get("Origin") not in (None, f"{request.scheme}://{request.host}"):
        raise Unauthorized(
            f"requests through a proxy or from another site need a key; set {keys.API_KEY} on the server"
        )
