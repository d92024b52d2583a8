"""Who may use the server. A web page that the user happens to visit may not."""

import hmac
import ipaddress
import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from monokernel.server.api import HttpError

OPEN_PATHS = ("/", "/health")


def is_loopback(name: str) -> bool:
    return name == "localhost" or ((address := _address(name)) is not None and address.is_loopback)


def choose_key(given: str | None) -> str | None:
    return given or os.environ.get("MONOKERNEL_API_KEY")


def check_exposure(host: str, key: str | None, no_api_key: bool, remedy: str) -> None:
    if not (is_loopback(host) or key or no_api_key):
        raise ValueError(f"listening on {host!r} lets others use the model: give {remedy}")


@dataclass(frozen=True)
class Guard:
    host: str = "127.0.0.1"  # the address that the server listens on
    key: str | None = None
    names: tuple[str, ...] = ()  # that clients may call it by, beside its addresses

    def check(self, path: str, headers: Headers) -> None:
        called = headers.get("host", "")
        if not self._answers_to(called):
            raise HttpError(403, "the Host header names another server; start this one with --allow-host NAME")
        if (origin := headers.get("origin")) is not None and origin not in (f"http://{called}", f"https://{called}"):
            raise HttpError(403, "pages of other origins may not use this server")
        if self.key and path not in OPEN_PATHS:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            offered = [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
            if not any(hmac.compare_digest(one.encode("latin-1"), self.key.encode()) for one in offered):
                raise HttpError(401, "the API key is missing or wrong", "invalid_api_key")

    def _answers_to(self, called: str) -> bool:
        """A page can point its own name at this address. It cannot use a bare address, and it lacks the key."""
        try:
            name = urlsplit(f"//{called}").hostname or ""
        except ValueError:
            return False
        if is_loopback(name) or name in (one.lower() for one in (self.host, *self.names)):
            return True
        return not is_loopback(self.host) and bool(self.key or _address(name))


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
