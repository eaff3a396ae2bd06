"""Messages about the past: what became of devices, and how much each project used."""

from datetime import date, datetime
from typing import Literal

from splice.protocol import Message

Lasting = Literal["held", "cleaning", "quarantined"]
Instant = Literal[
    "added", "disabled", "enabled", "missing", "returned", "removed", "drained", "resumed", "failed", "recovered"
]


class Span(Message, frozen=True, omit_defaults=True):
    """A time that a unit spent in one state, or the moment of a change to a device or a host."""

    what: Lasting | Instant
    since: datetime
    until: datetime | None  # None while it lasts
    device: str  # HOST_ADDRESS, as it was named then; for a host, its name
    device_uuid: str | None = None
    resource_class: str | None = None
    unit: str | None = None  # the same from a bind to the end of the cleaning after it
    handle: str | None = None  # the PCI address or mdev UUID that the guest had
    # The rest is left out unless the span is of the caller's project, or the caller is an admin.
    detail: str | None = None
    project: str | None = None
    user: str | None = None
    consumer: str | None = None
    instance: str | None = None  # the name of a standalone guest


class Use(Message, frozen=True):
    project: str
    resource_class: str
    hours: float  # for which units were held, summed over the units


class Usage(Message, frozen=True):
    since: date  # days are UTC, and both are included
    until: date
    uses: tuple[Use, ...]
    warnings: tuple[str, ...] = ()

    def rows(self) -> list[tuple[object, ...]]:
        body = [(each.project, each.resource_class, self.since, self.until, each.hours) for each in self.uses]
        return [("project", "resource_class", "since", "until", "hours"), *body]
