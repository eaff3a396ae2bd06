"""From a request to its handler and back, in the same way for every API."""

import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, ClassVar, Concatenate

import falcon
import msgspec
from falcon.asgi import App, Request, Response
from msgspec import Struct, field

from splice.api import limits, tracing
from splice.api.auth.identity import Authenticator
from splice.api.auth.policy import Policy, Rule
from splice.api.copies import Copies, attempt
from splice.api.limits import Refusal as Refusal
from splice.api.redaction import redact_error
from splice.devices.liveness import Liveness
from splice.devices.state import new_uuid
from splice.devices.tokens import Caller
from splice.instances.state import GuestState
from splice.ledger.turns import give_way
from splice.model.errors import Invalid, NotFound, SpliceError, Unauthenticated, Unavailable
from splice.model.settings import describe
from splice.openstack.link import Link
from splice.solver import effort

log = logging.getLogger(__name__)

_PART = 2**20
_NOBODY = Caller("", None, ())
encode = msgspec.json.Encoder().encode


class Services(Struct):
    """What handlers work with."""

    state: GuestState
    liveness: Liveness
    policy: Policy
    serves_accelerators: bool
    serves_placement: bool
    cors: bool
    openstack: Link | None = None
    challenge: str | None = None  # the WWW-Authenticate of a 401
    observe: Callable[[Call, float, SpliceError | None], None] | None = None  # told of each answer and its seconds
    copies: Copies = field(default_factory=Copies)
    orders: dict[object, Any] = {}  # the sorted indexes of `native.paging`


class Call:
    """One request. A handler returns the body (bytes as they are, None for none) and may set more on `response`."""

    __slots__ = ("body", "caller", "id", "prefix", "request", "response", "services", "state", "version")

    def __init__(self, services: Services, prefix: str, request: Request, response: Response) -> None:
        self.services, self.state, self.prefix = services, services.state, prefix
        self.request, self.response = request, response
        self.id = "req-" + new_uuid()
        self.caller, self.body = _NOBODY, b""
        self.version = -1  # the minor microversion, once it is agreed

    def write[**P, T](
        self, operation: Callable[Concatenate[GuestState, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Awaitable[T]:
        return self.services.copies.write(self.state.store, partial(operation, self.state, *args, **kwargs))

    def decode[T](self, kind: type[T]) -> T:
        limits.check_depth(self.body)
        try:
            return msgspec.json.decode(self.body.decode("utf-8-sig"), type=kind)
        except msgspec.ValidationError as error:
            raise Invalid(describe(error, kind)) from None
        except ValueError as error:
            raise Invalid(f"The body is not JSON: {error}.") from None


class Route(Struct, frozen=True):
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]  # given the call, and the path's fields by name
    rule: Rule | None  # None: open to all, without a token
    status: int = 200
    since: int = 0  # the first microversion that has it
    project_parameter: str | None = None  # the query parameter that names the rule's target, if not the caller's own
    max_body: int = limits.MAX_BODY  # 0: the handler reads the stream itself
    media: str = falcon.MEDIA_JSON  # of the answer


class Api:
    """A route table, and how its API spells versions and errors."""

    routes: ClassVar[Sequence[Route]]

    def __init__(self, services: Services, prefix: str, authenticate: Authenticator) -> None:
        self.services, self.prefix, self.authenticate = services, prefix, authenticate

    async def identify(self, call: Call) -> Caller:
        if not (token := call.request.get_header("X-Auth-Token")):
            raise Unauthenticated("This needs a token in X-Auth-Token. Clients read it from SPLICE_TOKEN.")
        return await self.authenticate(call.request, token)

    def negotiate(self, call: Call) -> None:
        """Set the call's version and the headers that every answer has."""

    def admit(self, call: Call, route: Route) -> None:
        """Refuse what is wrong with a request before policy is asked."""

    def adapt(self, route: Route) -> Route:
        """The route as it is served."""
        return route

    def refuse(self, call: Call, error: SpliceError) -> object:
        raise NotImplementedError

    def answered(self, call: Call, error: SpliceError | None) -> None:
        """Hear of each answer."""

    def mount(self, app: App[Request, Response]) -> None:
        paths: dict[str, dict[str, Route]] = {}
        for route in self.routes:
            paths.setdefault(route.path, {})[route.method] = self.adapt(route)
        for path, routes in paths.items():
            responder = staticmethod(self._responder(routes))
            resource = type("Resource", (), {f"on_{method.lower()}": responder for method in falcon.COMBINED_METHODS})
            app.add_route((self.prefix + path).rstrip("/") or "/", resource())
        app.add_sink(self._responder({}), self.prefix + "/")

    def _responder(self, routes: dict[str, Route]) -> Callable[..., Coroutine[Any, Any, None]]:
        public = bool(routes) and all(route.rule is None for route in routes.values())

        async def respond(request: Request, response: Response, **fields: str) -> None:
            started, refusal = time.perf_counter(), None
            call = Call(self.services, self.prefix, request, response)
            tracing.request_id.set(call.id)
            response.set_header("x-openstack-request-id", call.id)
            try:
                if request.method == "OPTIONS" and self._preflight(call, routes):
                    return
                await call.state.store.fresh()
                if not public:
                    call.caller = await self.identify(call)
                self.negotiate(call)
                route = routes.get(request.method) or _no_route(call, routes)
                self.admit(call, route)
                if route.rule:
                    name = route.project_parameter
                    project = request.get_param(name) if name else call.caller.project
                    call.caller = self.services.policy.check(route.rule[0], call.caller, project)
                if route.max_body and route.method in ("POST", "PUT", "PATCH"):
                    position = call.state.store.position
                    call.body = await limits.read(request, route.max_body)
                    if route.rule and call.state.store.position != position:  # perhaps the token was revoked meanwhile
                        await self.identify(call)
                response.status = route.status
                body, media = await _handle(call, route, fields), route.media
            except Exception as error:
                refusal = _as_refusal(call, error)
                response.status = refusal.status
                if refusal.status == 401 and self.services.challenge:
                    response.set_header("WWW-Authenticate", self.services.challenge)
                response.content_type = None
                body, media = self.refuse(call, redact_error(call, refusal)), falcon.MEDIA_JSON
            if not call.body and (request.expect or (refusal and refusal.status == 408)):  # the body may never come
                response.set_header("Connection", "close")
            if body is not None:
                response.data = body if type(body) is bytes else encode(body)
                response.content_type = response.content_type or media
            self.answered(call, refusal)
            if observe := self.services.observe:
                observe(call, time.perf_counter() - started, refusal)

        return respond

    def _preflight(self, call: Call, routes: dict[str, Route]) -> bool:
        """A browser asks without a token. The CORS middleware completes the answer from `Allow`."""
        if asked := self.services.cors and call.request.get_header("Access-Control-Request-Method") is not None:
            call.response.set_header("Allow", ", ".join(routes))
        return asked


async def _handle(call: Call, route: Route, fields: dict[str, str]) -> object:
    try:
        return await attempt(partial(_briefly, call, route, fields))
    except effort.Costly:
        body, status, headers = await call.services.copies.read(partial(_whole_answer, call, route, fields))
    call.response.status = status
    call.response.set_headers(headers)
    if not body or len(body) < _PART:
        return body
    call.response.content_type = call.response.content_type or route.media
    call.response.set_stream(_in_parts(body), len(body))
    return None


def _briefly(call: Call, route: Route, fields: dict[str, str]) -> Awaitable[object]:
    effort.allowance.set(effort.Allowance(effort.SLICE))
    return route.handler(call, **fields)


async def _in_parts(body: bytes) -> AsyncIterator[bytes]:
    """Handing 100 MB to the HTTP server at once would hold the others up after all."""
    for start in range(0, len(body), _PART):
        yield body[start : start + _PART]
        await give_way()


async def _whole_answer(call: Call, route: Route, fields: dict[str, str]) -> tuple[bytes | None, Any, Any]:
    body = await route.handler(call, **fields)
    return body if body is None or type(body) is bytes else encode(body), call.response.status, call.response.headers


def _no_route(call: Call, routes: dict[str, Route]) -> Route:
    if not routes:
        raise NotFound("The resource could not be found.")
    call.response.set_header("Allow", ", ".join(routes))
    raise Refusal(405, f"The method {call.request.method} is not allowed for this resource.")


def _as_refusal(call: Call, error: Exception) -> SpliceError:
    if isinstance(error, falcon.HTTPError):
        return Refusal(error.status_code, error.description or error.title)
    if isinstance(error, Unavailable) and not error.__cause__:
        log.warning("%s %s: %s", call.request.method, call.request.uri_template, error)
    elif not isinstance(error, SpliceError) or error.status >= 500:
        log.error("%s %s failed", call.request.method, call.request.uri_template, exc_info=error)
    return error if isinstance(error, SpliceError) else SpliceError(f"Splice failed. Its log has the cause: {call.id}.")
