"""Tokens."""

import hashlib
import re
from collections.abc import Sequence
from types import NoneType

from splice import protocol
from splice.client.base import Base, part
from splice.client.paging import every
from splice.protocol import Role, TokenView


class Tokens(Base):
    def create_token(
        self,
        name: str,
        roles: Sequence[Role] = ("member",),
        project: str = "default",
        expires_in: int | None = 90 * 86400,
    ) -> TokenView:
        """It lasts for `expires_in` seconds or, with None, for ever."""
        return self._call("POST", "/tokens", TokenView, protocol.TokenSpec(name, tuple(roles), project, expires_in))

    def tokens(self) -> list[TokenView]:
        return every(self._call, "/tokens", TokenView)

    def delete_token(self, name: str) -> None:
        """By its name or its secret. Of a secret only the digest is sent, so that no proxy logs it."""
        if re.fullmatch(r"splice_[\w-]{43}", name):
            name = hashlib.sha256(name.encode()).hexdigest()
        self._call("DELETE", f"/tokens/{part(name)}", NoneType)
