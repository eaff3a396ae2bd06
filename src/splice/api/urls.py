"""The URLs that responses contain.

Clients follow them with their token, so a URL says `http://` only if the client is known to have used that. A proxy
that terminates TLS need not say so. Where the origin is unknown, the URL is relative.
"""

import posixpath
import re

from falcon.asgi import Request

_AUTHORITY = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?", re.ASCII)
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


def get_client_scheme(request: Request) -> str | None:
    """Return the scheme that the client used, or None if a proxy may have changed it without saying so."""
    reported = {
        scheme.strip().lower()
        for header in (request.get_header("X-Forwarded-Proto"), *(hop.scheme for hop in request.forwarded or ()))
        for scheme in (header or "").split(",")
    }
    if request.scheme == "https" or "https" in reported:
        return "https"
    return "http" if "http" in reported or _is_direct(request) else None


def get_origin(request: Request) -> str:
    """Return the scheme and authority that the client used, or an empty string if they are unknown."""
    scheme, authority = get_client_scheme(request), request.forwarded_host.partition(",")[0].strip()
    return f"{scheme}://{authority}" if scheme and _AUTHORITY.fullmatch(authority) else ""


def build_location(request: Request, path: str) -> str:
    """Return the `Location` header for the absolute `path`.

    The relative form has no leading slash, because keystoneauth appends it to the endpoint, prefix included.
    """
    if origin := get_origin(request):
        return origin + path
    return posixpath.relpath(path, posixpath.dirname(request.scope["path"]))


def _is_direct(request: Request) -> bool:
    """Return whether the client addressed the socket that it reached."""
    address, port = request.scope["server"]
    names = ("localhost", f"[{address}]" if ":" in address else address)
    is_own_address = request.netloc in [f"{name}:{port}" for name in names]
    return is_own_address and not any(map(request.get_header, _PROXY_HEADERS))
