"""Browsers that have signed in.

A session stands for a token, which is checked again at each request. The token is sealed with the browser's cookie, of
which only a digest is stored, so neither a copy of the database nor the cookie gives it away.
"""

import hashlib
from operator import xor

from splice.devices.records import Session
from splice.devices.state import State
from splice.devices.tokens import digest

LIFETIME = 12 * 3600
_PER_USER = 50


def begin(tx: State, cookie: str, token: str, user: str) -> None:
    own = sorted((each for each in tx.sessions.all() if each.user == user), key=lambda each: -each.created)
    for old in [*own[_PER_USER - 1 :], *(each for each in tx.sessions.all() if _over(tx, each))]:
        tx.sessions.drop(old)
    tx.sessions.put(Session(digest(cookie), tx.clock(), _sealed(token.encode(), cookie), user))


def token_of(state: State, cookie: str) -> str | None:
    session = state.sessions.get(digest(cookie))
    return _sealed(session.token, cookie).decode() if session and not _over(state, session) else None


def end(tx: State, cookie: str) -> None:
    if session := tx.sessions.get(digest(cookie)):
        tx.sessions.drop(session)


def _over(state: State, session: Session) -> bool:
    return state.clock() > session.created + LIFETIME


def _sealed(data: bytes, cookie: str) -> bytes:
    """Its own inverse. A cookie is random and seals one token, so the pad is never used twice."""
    return bytes(map(xor, data, hashlib.shake_256(b"seal " + cookie.encode()).digest(len(data)), strict=True))
