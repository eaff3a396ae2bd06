"""One part of a list."""

from msgspec import Struct

DEFAULT_SIZE, LARGEST = 500, 1000


class Page[T](Struct, frozen=True):
    """Give `next` as the `marker` of the same query to get the page after this one. It is null on the last."""

    items: list[T]
    next: str | None = None
