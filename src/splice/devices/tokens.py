"""Splice's own tokens, and who a caller is."""

import hashlib
import secrets
from collections.abc import Iterable

from msgspec import Struct

from splice.devices.records import Token
from splice.devices.state import State, new_uuid
from splice.model.errors import Conflict, Forbidden, NotFound, Unauthenticated

PREFIX = "splice_"
_LADDER = ("admin", "manager", "member", "reader")  # as in Keystone, each implies the next


class Caller(Struct, frozen=True, cache_hash=True):
    user: str
    project: str | None  # None for a token whose scope is not a project
    roles: tuple[str, ...]
    service: bool = False  # a service, such as Nova, vouches for the call
    host: str | None = None  # the host whose agent this is
    keystone: bool = False  # then guests are Nova's, and only a service may bind and unbind
    # Policy sets these two from the rule of the route that is called.
    creator_rule: str | None = None  # that rule, if it allows only the objects that this user created
    is_limited_to_project: bool = False  # it allows this admin only the objects of the token's project

    @property
    def admin(self) -> bool:
        return "admin" in self.roles

    def owns(self, project: str) -> bool:
        return project == self.project or (self.admin and not self.is_limited_to_project)

    def may_access(self, project: str, creator: str) -> bool:
        """Return whether the call may touch an object of `project` that the user `creator` created."""
        return self.owns(project) and (self.creator_rule is None or creator == self.user)

    def check_creator(self, creator: str, description: str) -> None:
        if self.creator_rule and creator != self.user:
            raise Forbidden(
                f"Policy allows {self.creator_rule} only to the creator of {description}. Use a token of {creator}."
            )

    def acting_for(self, project: str | None) -> str:
        """The project that a new object belongs to."""
        if project and not self.owns(project):
            raise Forbidden("project: only an admin may name another project. Leave it out.")
        return project or self.project or ""


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()  # secrets are long and random, so no slow hash is needed


def new_secret() -> str:
    return PREFIX + secrets.token_urlsafe(32)


def identify(state: State, secret: str) -> Caller | None:
    key = digest(secret)
    if token := state.token_with_digest(key):
        if _expired(state, token):
            raise Unauthenticated(
                f"The token {token.name} has expired. Ask an admin for another: `splice token create`."
            )
        return Caller(token.name, token.project, token.roles)
    if host := state.host_with_credential(key):
        if host.retired:
            raise Forbidden(f"Host {host.name} was retired. To enrol it anew, empty its agent's state folder.")
        return Caller(host.name, host.uuid, ("host",), host=host.uuid)
    return None


def _expired(state: State, token: Token) -> bool:
    return token.expires is not None and token.expires <= state.clock()


def create(tx: State, name: str, project: str, roles: Iterable[str], secret: str, life: int | None = None) -> Token:
    """It lasts for `life` seconds, or for ever. It takes the place of an expired one of its name."""
    if (old := tx.tokens.get(name)) and not _expired(tx, old):
        raise Conflict(f"There is already a token {name}. Choose another name, or delete that one.")
    implied = {each for role in roles for each in (_LADDER[_LADDER.index(role) :] if role in _LADDER else (role,))}
    now = tx.clock()
    expires = None if life is None else now + life
    return tx.tokens.put(Token(new_uuid(), now, name, digest(secret), project, tuple(sorted(implied)), expires))


def delete(tx: State, name: str) -> None:
    """By its name, or else by its secret or the digest of that: whoever finds a leaked one knows no more."""
    token = tx.tokens.get(name) or tx.token_with_digest(name) or tx.token_with_digest(digest(name))
    if token is None:
        raise NotFound(f"There is no token {name}. `splice token list` shows them.")
    tx.tokens.drop(token)
