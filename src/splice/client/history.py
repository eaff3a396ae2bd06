"""Who held what, and usage."""

from collections.abc import Iterator
from datetime import date
from urllib.parse import urlencode

from splice.chronicle import Span, Usage
from splice.client.base import Base
from splice.model.page import Page


class History(Base):
    def history(
        self,
        host: str | None = None,
        device: str | None = None,
        project: str | None = None,
        since: date | str | None = None,
        until: date | str | None = None,
    ) -> Iterator[Span]:
        """What still lasts, and then the rest by when it ended. Pages are fetched as they are needed."""
        query = {"host": host, "device": device, "project": project, "since": since, "until": until}
        page: Page[Span] = Page([], "")
        while page.next is not None:
            page = self._call("GET", f"/history?{_query(**query, marker=page.next)}", Page[Span])
            yield from page.items

    def usage(
        self, project: str | None = None, since: date | str | None = None, until: date | str | None = None
    ) -> Usage:
        """Over whole days in UTC, both included. Without days, this month's."""
        return self._call("GET", f"/usage?{_query(project=project, since=since, until=until)}", Usage)


def _query(**values: object) -> str:
    return urlencode({name: value for name, value in values.items() if value})
