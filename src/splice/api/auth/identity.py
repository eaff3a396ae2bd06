"""Ways to learn who sent a request."""

from collections.abc import Awaitable, Callable

from falcon.asgi import Request
from msgspec.structs import replace

from splice.devices import tokens
from splice.devices.state import State
from splice.devices.tokens import Caller
from splice.model.errors import Unauthenticated

Authenticator = Callable[[Request, str], Awaitable[Caller]]  # given the request and its X-Auth-Token
# An agent learns here that it must enrol. Its secret is shown to nobody else, and Keystone need not be up.
_HOSTS_ONLY = ("/v1/agent/work", "/v1/agent/report", "/v1/agent/guests", "/v1/agent/outcomes")


def by_token(state: State, otherwise: Authenticator | None = None) -> Authenticator:
    """Splice's own tokens and host credentials. One that has been revoked is not shown to `otherwise`."""

    async def authenticate(request: Request, secret: str) -> Caller:
        if (caller := tokens.identify(state, secret)) is None:
            if otherwise and not (secret.startswith(tokens.PREFIX) or request.path.startswith(_HOSTS_ONLY)):
                return await otherwise(request, secret)
            raise Unauthenticated("The token is not valid here. Ask an admin for one: `splice token create`.")
        if vouching := request.get_header("X-Service-Token"):
            if (service := tokens.identify(state, vouching)) is None:
                raise Unauthenticated("The service token is not valid here.")
            return replace(caller, service="service" in service.roles)
        return caller

    return authenticate


async def by_headers(request: Request, token: str) -> Caller:
    """Believe the caller, as upstream's noauth2 does. The token is USER or USER:PROJECT."""
    user, _, project = token.partition(":")
    roles = request.get_header("X-Roles", default="admin" if user == "admin" else "")
    return Caller(
        user,
        None if request.get_header("OpenStack-System-Scope") else request.get_header("X-Project-Id") or project or user,
        tuple([role.strip().lower() for role in roles.split(",")]),
        service="service" in request.get_header("X-Service-Roles", default="").split(","),
    )
