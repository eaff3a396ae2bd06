"""Reading a list to its end."""

from collections.abc import Callable
from typing import Any

from splice.client.base import part
from splice.model.page import Page


def every[T](call: Callable[[str, str, Any], Page[T]], path: str, kind: type[T]) -> list[T]:
    """What exists throughout comes exactly once, whatever is created or deleted meanwhile."""
    page = call("GET", path, paged := Page[kind])  # type: ignore[valid-type]
    found = page.items
    while page.next is not None:
        page = call("GET", f"{path}{'&' if '?' in path else '?'}marker={part(page.next)}", paged)
        found += page.items
    return found
