"""Explanations. With a `host`, only that one is looked at. Quota is that of `project`, or else the caller's."""

from urllib.parse import urlencode

from splice.client.base import Base, part
from splice.explanation import Disappointment, Explanation


class Explaining(Base):
    def explain_flavor(self, name: str, host: str | None = None, project: str | None = None) -> Explanation:
        return self._explain(f"flavors/{part(name)}", host=host, project=project)

    def explain_profile(self, name: str, host: str | None = None, project: str | None = None) -> Explanation:
        return self._explain(f"profiles/{part(name)}", host=host, project=project)

    def explain_query(self, query: str, host: str | None = None) -> Explanation:
        """The query string of a Placement candidates query, or its URL."""
        return self._explain("candidates", query=query, host=host)

    def explain_request(self, request_id: str, host: str | None = None) -> Explanation:
        """A recent query that found nothing, by Splice's request id or Nova's."""
        return self._explain(f"requests/{part(request_id)}", host=host)

    def disappointments(self, limit: int = 50) -> list[Disappointment]:
        return self._call("GET", f"/explain/requests?limit={limit}", list[Disappointment])

    def _explain(self, path: str, **query: str | None) -> Explanation:
        given = urlencode({name: value for name, value in query.items() if value is not None})
        return self._call("GET", f"/explain/{path}?{given}", Explanation)
