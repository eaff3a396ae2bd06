"""One request for a page: what its caller may do, and how the page is written."""

import hashlib
import re
from datetime import datetime
from functools import cache
from pathlib import Path
from urllib.parse import quote, urlencode

import jinja2

from splice.api.auth.policy import Rule
from splice.api.native.routes import NativeApi
from splice.api.routing import Call
from splice.devices.census import Census
from splice.ledger.headroom import Headroom

HTML = "text/html; charset=utf-8"
STATIC = Path(__file__).with_name("static")


@cache
def rule(native: str) -> Rule:
    """That of a native route, such as "GET /hosts". A page allows what the API allows, and no more."""
    return next(each.rule for each in NativeApi.routes if f"{each.method} {each.path}" == native and each.rule)


def _duration(seconds: float) -> str:
    for size, name, small, lesser in ((86400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s")):
        if seconds >= size:
            return f"{seconds // size:.0f} {name} {seconds % size // small:.0f} {lesser}"
    return f"{max(0, seconds):.1f} s"


def short(name: str) -> str:
    """A class without the board, or a model without the chip: 1_10C and H100 SXM5 80GB."""
    return re.sub(r"^CUSTOM_(VGPU_[^_]+_)?|^.*\[|\]$", "", name)


def _when(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_PAGES.filters.update(duration=_duration, when=_when, n="{:,}".format, short=short)
_PAGES.globals["style"] = hashlib.sha256((STATIC / "splice.css").read_bytes()).hexdigest()[:12]


class Visit:
    def __init__(self, call: Call, fleet: Census, headroom: Headroom) -> None:
        self.call, self.state, self.caller, self.fleet, self.headroom = call, call.state, call.caller, fleet, headroom

    def may(self, native: str) -> bool:
        return self.call.services.policy.allows(rule(native)[0], self.caller, self.caller.project)

    def require(self, native: str) -> None:
        self.call.services.policy.check(rule(native)[0], self.caller, self.caller.project)

    def url(self, *parts: str, **query: object) -> str:
        asked = urlencode({name: value for name, value in query.items() if value})
        return f"{self.call.prefix}/{'/'.join(quote(part, ':') for part in parts)}{'?' * bool(asked)}{asked}"

    def page(self, template: str, /, **values: object) -> bytes:
        known = {"visit": self, "url": self.url, "may": self.may, "now": self.state.clock()}
        return _PAGES.get_template(f"{template}.html").render(known, **values).encode(errors="replace")

    def go_to(self, url: str) -> None:
        self.call.response.status = 303
        self.call.response.location = url
