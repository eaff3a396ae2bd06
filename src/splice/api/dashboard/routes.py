"""The route table, and the headers and errors that every page has."""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any

from msgspec.structs import replace

from splice.api.auth.identity import Authenticator
from splice.api.dashboard import fleet, hardware, past, planning, signing
from splice.api.dashboard.visit import HTML, STATIC, Visit, rule
from splice.api.native.signature import Signature
from splice.api.routing import Api, Call, Route, Services
from splice.devices import sessions
from splice.devices.census import Census
from splice.devices.tokens import Caller
from splice.ledger.headroom import Headroom
from splice.model.errors import SpliceError, Unauthenticated

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; frame-ancestors 'none'; "
        "base-uri 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_FORM = 2**14  # bytes; a Keystone token may have 8,192


def _file(name: str, media: str) -> Route:
    content = (STATIC / name).read_bytes()

    async def get_file(visit: Visit, *, v: str = "") -> bytes:
        visit.call.response.cache_control = ["max-age=86400"]  # `v` changes with the content
        return content

    return Route("GET", f"/static/{name}", get_file, None, media=media)


def _page(path: str, handler: Callable[..., Awaitable[Any]], native: str | None = None) -> Route:
    return Route("GET", path, handler, rule(native) if native else signing.USE, media=HTML)


def _action(path: str) -> Route:
    return Route("POST", path, hardware.act, rule(f"POST {path}"), max_body=_FORM)


class DashboardApi(Api):
    routes = (
        _page("/", fleet.show_fleet),
        _page("/hosts/{name}", hardware.show_host, "GET /hosts/{name}"),
        _page("/devices/{name}", hardware.show_device, "GET /devices/{name}"),
        *(_action(f"/hosts/{{name}}/{verb}") for verb in ("drain", "resume")),
        *(_action(f"/devices/{{name}}/{verb}") for verb in ("disable", "enable", "clean")),
        _page("/capacity", planning.show_capacity),
        _page("/explain", planning.show_explanation),
        _page("/history", past.show_history, "GET /history"),
        _page("/usage", past.show_usage, "GET /usage"),
        replace(_page("/usage.csv", past.get_usage_csv, "GET /usage.csv"), media="text/csv; charset=utf-8"),
        Route("GET", "/sign-in", signing.go_home, None),  # a refused sign-in leaves this in the address bar
        Route("POST", "/sign-in", signing.sign_in, None, max_body=_FORM, media=HTML),
        Route("POST", "/sign-out", signing.sign_out, None, max_body=_FORM),
        _file("splice.css", "text/css; charset=utf-8"),
        _file("icon.svg", "image/svg+xml"),
    )

    def __init__(
        self, services: Services, prefix: str, authenticate: Authenticator, census: Census, headroom: Headroom
    ) -> None:
        super().__init__(services, prefix, authenticate)
        self._visit = partial(Visit, fleet=census, headroom=headroom)

    async def identify(self, call: Call) -> Caller:
        token = call.request.get_header("X-Auth-Token") or sessions.token_of(call.state, signing.cookie(call))
        if not token:
            raise Unauthenticated("You have been signed out." if signing.cookie(call) else "")
        return await signing.caller_with(call, self.authenticate, token)

    def negotiate(self, call: Call) -> None:
        call.response.set_headers(_HEADERS)

    def admit(self, call: Call, route: Route) -> None:
        if route.method == "POST":
            signing.check_origin(call)
        given: Any = call.request.params
        for name, value in list(given.items()):  # a form sends its empty fields too
            if isinstance(value, str) and not (given.update({name: value.strip()}) or given[name]):
                del given[name]

    def adapt(self, route: Route) -> Route:
        more = {"authenticate": self.authenticate} if route.handler is signing.sign_in else {}

        @wraps(route.handler)
        def handle(call: Call, **fields: Any) -> Awaitable[Any]:
            return route.handler(self._visit(call), **fields, **more)

        return replace(route, handler=Signature(replace(route, handler=handle)))

    def refuse(self, call: Call, error: SpliceError) -> object:
        self.negotiate(call)
        visit, request = self._visit(call), call.request
        call.response.content_type = HTML
        if error.status == 401 and not request.uri_template:
            call.response.status = 404
            return visit.page("refusal", status=404, problem="The resource could not be found.")
        if error.status == 401:
            wanted = request.relative_uri if request.method == "GET" else request.path.rpartition("/")[0]
            return visit.page("sign-in", problem=str(error), next=signing.destination(visit, wanted))
        return visit.page("refusal", status=error.status, problem=str(error))
