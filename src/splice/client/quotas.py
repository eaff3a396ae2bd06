"""Quotas, of which the project `*` has the default; and declarations."""

from collections.abc import Mapping, Sequence
from types import NoneType
from urllib.parse import urlencode

from splice.client.base import Base, part
from splice.client.paging import every
from splice.declaration import Declaration, Difference, QuotaSpec, QuotaView


class Quotas(Base):
    def quotas(self) -> list[QuotaView]:
        return every(self._call, "/quotas", QuotaView)

    def quota(self, project: str | None = None) -> QuotaView:
        """Without a project, the caller's own."""
        return self._call("GET", "/quota" if project is None else f"/quotas/{part(project)}", QuotaView)

    def set_quota(self, project: str, limits: Mapping[str, int | None], unset: Sequence[str] = ()) -> QuotaView:
        """A limit of None lifts the default. Classes in `unset` follow it again, and the others stay as they are."""
        return self._call("PATCH", f"/quotas/{part(project)}", QuotaView, QuotaSpec(dict(limits), tuple(unset)))

    def delete_quota(self, project: str) -> None:
        self._call("DELETE", f"/quotas/{part(project)}", NoneType)

    def apply(self, wanted: Declaration, dry_run: bool = False, prune: bool = False, expect: str = "") -> Difference:
        """All of it or nothing. With the digest of a dry run in `expect`, only if the difference is still that."""
        query = urlencode({"dry_run": dry_run, "prune": prune, "expect": expect})
        return self._call("POST", f"/apply?{query}", Difference, wanted, timeout=600)
