"""Pages of lists. A marker holds the key of the last record shown, so it stays good when that record goes."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any
from zlib import crc32

from msgspec import Struct

from splice.api.routing import Call
from splice.model.errors import Invalid
from splice.model.page import DEFAULT_SIZE, Page
from splice.store.table import Table


def by_name(record: Any) -> str:
    """So that gpu-2 comes before gpu-10."""
    name = record.name
    return f"{name.partition('.')[0].rstrip('0123456789')} {len(name):03}{name}"


class _Order[R: Struct]:
    """A table's records by a key, kept up to date from its first use. Those whose key is None are left out."""

    def __init__(self, table: Table[R], key: Callable[[R], str | None]) -> None:
        self.records = {found: record for record in table.rows.values() if (found := key(record)) is not None}
        self.keys, self._key = sorted(self.records), key
        table.watchers.append(self._follow)

    def _follow(self, old: R | None, new: R | None) -> None:
        was, now = old and self._key(old), new and self._key(new)
        if was and was != now and self.records.get(was) is old:  # while catching up, another may have the key already
            del self.records[was], self.keys[bisect_left(self.keys, was)]
        if new and now:
            if now not in self.records:
                insort(self.keys, now)
            self.records[now] = new


def marker(call: Call) -> str:
    """The key after which the page begins."""
    given = call.request.get_param("marker", default="")
    with suppress(ValueError):
        key = urlsafe_b64decode(given[:-8] + "==").decode()
        if not given or given == _marker_for(key):
            return key
    raise Invalid("marker: that is not the `next` of a page. Copy it again, or leave it out to start over.")


def _marker_for(key: str) -> str:
    """It needs no quoting, and has a checksum, since a mangled one would silently skip records."""
    return f"{urlsafe_b64encode(key.encode()).decode().rstrip('=')}{crc32(key.encode()):08x}"


def ordered[R: Struct](
    call: Call, table: Table[R], key: Callable[[R], str | None], start: str = ""
) -> Iterator[tuple[str, R]]:
    """Each key and its record, from `start` on. `key` is a function of a module, and differs for each record."""
    if (order := call.services.orders.get((table, key))) is None:
        order = call.services.orders[table, key] = _Order(table, key)
    keys, records = order.keys, order.records
    return ((keys[i], records[keys[i]]) for i in range(bisect_left(keys, start), len(keys)))


def cut[T](call: Call, pairs: Iterable[tuple[str, T]]) -> Page[T]:
    """The first of these keys and views, which begin after the marker."""
    limit = call.request.get_param_as_int("limit", default=DEFAULT_SIZE)
    taken = list(islice(pairs, limit + 1))
    return Page([view for _, view in taken[:limit]], _marker_for(taken[limit - 1][0]) if taken[limit:] else None)


def page[R: Struct, T](
    call: Call,
    table: Table[R],
    key: Callable[[R], str | None],
    view: Callable[[R], T],
    keep: Callable[[R], object] = lambda _: True,
) -> Page[T]:
    following = ordered(call, table, key, marker(call) + "\0")
    return cut(call, ((found, view(record)) for found, record in following if keep(record)))
