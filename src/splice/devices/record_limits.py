"""Limits on the records that an enrolment token or a host's credential can create."""

from collections.abc import Callable
from typing import Any

from splice.devices.records import Device
from splice.devices.state import State
from splice.model.errors import Conflict
from splice.store.table import Table

MAX_HOSTS = 100_000
MAX_DEVICES_PER_HOST = 4_096  # one report has at most 1,024, but a missing device keeps its record
MAX_CUSTOM_NAMES = 100_000  # of traits, and of resource classes


def enforce_record_limits(state: State) -> None:
    """Refuse each operation that adds a record beyond its limit. Existing records can still change and go."""

    def check_devices(changes: list[tuple[Device | None, Device | None]]) -> None:
        for host_uuid in {new.host for old, new in changes if new and not old}:
            if len(state.devices_of(host_uuid)) > MAX_DEVICES_PER_HOST:
                raise Conflict(
                    f"Host {state.hosts[host_uuid].name} may have {MAX_DEVICES_PER_HOST:,} devices. "
                    "Remove those that are missing with `splice device forget`."
                )

    def limit_table(
        table: Table[Any], max_count: int, description: str, count: Callable[[], int] | None = None
    ) -> None:
        def check_count(changes: list[tuple[Any, Any]]) -> None:
            is_large = len(table.rows) > max_count and any(new and not old for old, new in changes)
            if is_large and (count is None or count() > max_count):
                raise Conflict(f"There may be {max_count:,} {description}. Delete those that are unused.")

        table.rules.append(check_count)

    state.devices.rules.append(check_devices)
    limit_table(state.hosts, MAX_HOSTS, "hosts", lambda: sum(not host.retired for host in state.hosts.rows.values()))
    limit_table(state.traits.custom, MAX_CUSTOM_NAMES, "custom traits")
    limit_table(state.classes.custom, MAX_CUSTOM_NAMES, "custom resource classes")
