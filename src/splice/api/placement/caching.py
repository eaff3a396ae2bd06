"""The cache headers of microversion 1.15."""

from email.utils import formatdate
from functools import lru_cache

from splice.api.routing import Call


def stamp(call: Call, modified: float | None = None) -> None:
    """Without a time of its own, an answer was modified now."""
    if call.version >= 15:
        call.response.set_header("cache-control", "no-cache")
        call.response.set_header("last-modified", _date(int(modified or call.state.clock())))


@lru_cache(1024)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)
