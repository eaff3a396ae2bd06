"""Importing from Placement and Cyborg, and auditing."""

from splice.client.base import Base
from splice.protocol import Finding, ImportReport
from splice.snapshot import Snapshot


class OpenStack(Base):
    def import_state(self, old: Snapshot, dry_run: bool = False) -> ImportReport:
        return self._call("POST", f"/import?dry_run={dry_run}", ImportReport, old, timeout=3600)

    def compare_state(self, old: Snapshot) -> list[str]:
        """Where the server's state differs from that of a Placement and a Cyborg."""
        return self._call("POST", "/import/compare", list[str], old, timeout=3600)

    def audit(self) -> list[Finding]:
        return self._call("GET", "/audit", list[Finding], timeout=3600)
