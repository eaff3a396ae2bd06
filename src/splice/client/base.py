"""The connection that every part of the client calls through."""

from typing import Self
from urllib.parse import quote

from splice.transport import Connection, locate


def part(name: str) -> str:
    return quote(name, safe="").replace(".", "%2E") or "%20"


class Base:
    def __init__(self, url: str | None = None, token: str | None = None, ca: str | None = None) -> None:
        self._connection = Connection(*locate(url, token), ca)
        self._call = self._connection.call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
