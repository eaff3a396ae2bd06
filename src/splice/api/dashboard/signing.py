"""Signing in and out, and telling the dashboard's own forms from those of other sites."""

import re
import secrets
from urllib.parse import parse_qsl, urlsplit

from splice.api.auth.identity import Authenticator
from splice.api.auth.policy import READER
from splice.api.dashboard.visit import Visit
from splice.api.routing import Call
from splice.api.urls import get_client_scheme
from splice.devices import sessions
from splice.devices.tokens import Caller
from splice.model.errors import Forbidden, Unauthenticated

USE = ("splice:dashboard:use", READER)
COOKIE = "splice_session"


def cookie(call: Call) -> str:
    return (call.request.get_cookie_values(COOKIE) or [""])[0]


async def caller_with(call: Call, authenticate: Authenticator, token: str) -> Caller:
    if not (token.isascii() and token.isprintable() and token):
        raise Unauthenticated("That is not a token. Copy it again.")
    caller = await authenticate(call.request, token)
    call.services.policy.check(USE[0], caller, caller.project)
    return caller


def check_origin(call: Call) -> None:
    """Browsers say where a form came from, and no page can make them lie. Over plain HTTP they send only Origin."""
    request = call.request
    if site := request.get_header("Sec-Fetch-Site"):
        ours = site == "same-origin"
    else:
        ours = request.get_header("Origin", default="").partition("://")[2] == request.forwarded_host
    if not ours:
        raise Forbidden("That form was not sent from this dashboard, so nothing was done. Scripts use the API at /v1.")


def destination(visit: Visit, wanted: str) -> str:
    """A page of ours, whatever was asked for."""
    ours = re.fullmatch(rf"{visit.call.prefix}/(?![/\\])[!-~]*", wanted) and "/sign-" not in urlsplit(wanted).path
    return wanted if ours else visit.url()


async def sign_in(visit: Visit, body: bytes, authenticate: Authenticator) -> bytes | None:
    call, form = visit.call, dict(parse_qsl(body.decode(errors="replace")))
    token, after = form.get("token", "").strip(" \t\r\n\ufeff"), destination(visit, form.get("next", ""))
    try:
        call.caller = await caller_with(call, authenticate, token)
    except (Unauthenticated, Forbidden) as refusal:
        call.response.status = refusal.status
        return visit.page("sign-in", problem=str(refusal), next=after)
    await call.write(sessions.begin, secret := secrets.token_urlsafe(32), token, call.caller.user)
    origin = call.request.get_header("Origin", default="")
    secure = origin.startswith("https:") or get_client_scheme(call.request) == "https"
    call.response.set_cookie(COOKIE, secret, path=call.prefix or "/", secure=secure, http_only=True, same_site="Lax")
    visit.go_to(after)
    return None


async def go_home(visit: Visit) -> None:
    visit.go_to(visit.url())


async def sign_out(visit: Visit) -> None:
    if sessions.token_of(visit.state, cookie(visit.call)):
        await visit.call.write(sessions.end, cookie(visit.call))
    visit.call.response.unset_cookie(COOKIE, path=visit.call.prefix or "/")
    visit.go_to(visit.url())
