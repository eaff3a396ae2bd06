"""Waiting until what is visible on a PostgreSQL primary is also on its synchronous standbys.

A COMMIT whose wait for the standbys is ended by a cancel request, by the end of its backend or by a restart is visible
on the primary all the same, and a failover loses it. No unprivileged query tells such a commit from a replicated one.
"""

from collections.abc import Callable
from contextlib import suppress

from splice.store.connection import SILENCE, Busy, Connection, Lost

_UNCONFIRMED = (
    "The database's synchronous standby has not confirmed the latest commit. "
    "Start the standby, or remove it from synchronous_standby_names."
)
# A row lock is written to the WAL, so its commit waits for the standbys. This one blocks no writer.
_BARRIER = "SELECT id FROM lease FOR KEY SHARE"
_HAS_STALLED_COMMIT = (
    "EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'SyncRep'"
    f" AND query_start < now() - interval '{SILENCE - 1} s')"
)


class ReplicationBarrier:
    """Has its own connection, so that the caller's transaction stays open."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        self._connection: Connection | None = None
        self._has_succeeded = False  # on this connection

    def wait_for_standbys(self) -> None:
        """Return once every commit that was visible before this call is replicated. Raise `Busy` otherwise."""
        connection = self._connection = self._connection or self._connect()
        try:
            # A backend goes on waiting after its client has timed out, so retries would use up max_connections.
            if self._has_succeeded or not connection.fetch_value(_HAS_STALLED_COMMIT):
                connection.commit(_BARRIER)
                self._has_succeeded = True
                return
        except (Lost, *connection.errors):
            self.close()
        raise Busy(_UNCONFIRMED)

    def close(self) -> None:
        connection, self._connection, self._has_succeeded = self._connection, None, False
        if connection:
            with suppress(*connection.errors):
                connection.close()
