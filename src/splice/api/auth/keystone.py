"""Keystone's tokens, checked by keystonemiddleware in a thread and then remembered for a while."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from falcon.asgi import Request
from keystonemiddleware.auth_token import BaseAuthProtocol, InvalidToken
from webob import Request as WsgiRequest
from webob import Response as WsgiResponse

from splice.devices.tokens import Caller
from splice.model.errors import Unauthenticated
from splice.openstack.service import Service
from splice.openstack.settings import Keystone

_REMEMBERED = 4096
Tokens = tuple[str, str | None]  # the user's and the service's


class _Middleware(BaseAuthProtocol):  # type: ignore[misc]
    """Upstream's rules for expiry, service tokens and access rules, on Splice's own connection to Keystone."""

    def __init__(self, keystone: Service, kind: str, roles: tuple[str, ...]) -> None:
        quiet = logging.getLogger("keystonemiddleware")
        vouching = {"service_token_roles": roles, "service_token_roles_required": True}  # older releases default to no
        super().__init__(WsgiResponse(), quiet, service_type=kind, **vouching)
        self._keystone = keystone

    def fetch_token(self, token: str, allow_expired: bool = False) -> Any:
        headers = {"X-Subject-Token": token, "OpenStack-Identity-Access-Rules": "1"}
        path = "/auth/tokens?allow_expired=1" if allow_expired else "/auth/tokens"
        if not token or (found := self._keystone.request("GET", path, none_for=[404], headers=headers)) is None:
            raise InvalidToken
        return found


class KeystoneTokens:
    """An `Authenticator` for one service type of the catalog."""

    def __init__(self, keystone: Service, settings: Keystone, kind: str, clock: Callable[[], float] = time.monotonic):
        self._middleware = _Middleware(keystone, kind, settings.service_token_roles)
        self._threads, self._settings, self._clock = keystone.threads, settings, clock
        self._known: dict[Tokens, tuple[Caller, float]] = {}  # each until a time; the oldest first

    async def __call__(self, request: Request, token: str) -> Caller:
        tokens = token, request.get_header("X-Service-Token")
        if (known := self._known.get(tokens)) and self._clock() < known[1]:
            return known[0]
        self._known.pop(tokens, None)
        loop = asyncio.get_running_loop()
        known = self._known[tokens] = await loop.run_in_executor(self._threads, self._check, request, tokens)
        if len(self._known) > _REMEMBERED:
            del self._known[next(iter(self._known))]
        return known[0]

    def _check(self, request: Request, tokens: Tokens) -> tuple[Caller, float]:
        headers = {name: each for name, each in zip(("X-Auth-Token", "X-Service-Token"), tokens, strict=True) if each}
        if not all(each.isascii() and each.isprintable() and len(each) < 8192 for each in headers.values()):
            raise Unauthenticated("That is not a Keystone token. Get one with `openstack token issue`.")
        checked = WsgiRequest.blank("/", headers=headers, method=request.method, path_info=request.path)
        checked.get_response(self._middleware)
        if tokens[1] and checked.headers.get("X-Service-Identity-Status") != "Confirmed":
            roles = " or ".join(self._settings.service_token_roles)
            raise Unauthenticated(f"The service token is not valid, or its user lacks the role {roles}.")
        if checked.headers.get("X-Identity-Status") != "Confirmed":
            raise Unauthenticated("Keystone does not accept the token for this. Get one with `openstack token issue`.")
        found = checked.environ["keystone.token_auth"]
        user, service = found.user, found.service
        # A service vouches for a token that has expired. Access rules depend on the request, so are never remembered.
        remaining_seconds = (service or user).expires.timestamp() - time.time()
        until = self._clock() + min(self._settings.token_cache_time, remaining_seconds)
        ruled = checked.environ["keystone.token_info"]["token"].get("application_credential", {}).get("access_rules")
        held = tuple(sorted(role.lower() for role in user.role_names))
        caller = Caller(user.user_id, user.project_id, held, service is not None, keystone=True)
        return caller, until if ruled is None else 0
