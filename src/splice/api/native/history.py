"""Who held what, and usage."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from splice.api.auth.policy import READER
from splice.api.native import quotas
from splice.api.native.signature import Text
from splice.api.routing import Call, Route
from splice.chronicle import Span, Usage
from splice.devices import history, limits, usage
from splice.model.errors import Invalid, NotFound
from splice.model.page import DEFAULT_SIZE, LARGEST, Page
from splice.model.sheet import as_csv

Moment = Annotated[str, Meta(max_length=40, description="An ISO 8601 day or time, in UTC unless it has an offset.")]
Day = Annotated[str, Meta(max_length=40, description="An ISO 8601 day, in UTC.")]


async def list_history(
    call: Call,
    *,
    host: Text = "",
    device: Text = "",
    project: Text = "",
    since: Moment = "",
    until: Moment = "",
    limit: Annotated[int, Meta(ge=1, le=LARGEST)] = DEFAULT_SIZE,
    marker: Text = "",
) -> Page[Span]:
    """What units have been doing and who held them: first what still lasts, then the rest by when it ended."""
    caller = call.caller
    sees_fleet = call.services.policy.allows("splice:device:read", caller, caller.project)
    whose = await _whose(call, project, sees_fleet)
    first, last = _moment("since", since)[0] if since else None, sum(_moment("until", until)) if until else None
    if first is not None and last is not None and first > last:
        raise Invalid(f"since: {since} is after until, {until}. Swap them.")
    only = history.Filter(*history.place(call.state, host, device), whose, first, last)
    found = await history.spans(call.state, only, marker, limit + 1)
    hidden = dict.fromkeys(("project", "user", "consumer", "instance", "detail"))  # a host's words may name a guest
    shown = [span if caller.owns(span.project or "") else replace(span, **hidden) for _, span in found[:limit]]
    return Page(shown, found[limit - 1][0] if found[limit:] else None)


async def get_usage(call: Call, *, project: Text = "", since: Day = "", until: Day = "") -> Usage:
    """Hours held by project and class, over whole days in UTC. Without days, this month's."""
    whose = await _whose(call, project, call.caller.admin and not call.caller.is_limited_to_project)
    found = await usage.report(call.state, whose, _day("since", since), _day("until", until))
    if project and whose == project and not (found.uses or limits.known(call.state, project)):
        return replace(found, warnings=(f"No token or consumer has the project {project} now. Check its name.",))
    return found


async def get_usage_csv(call: Call, *, project: Text = "", since: Day = "", until: Day = "") -> bytes:
    """The same for a spreadsheet."""
    found = await get_usage(call, project=project, since=since, until=until)
    call.response.downloadable_as = f"splice-usage-{found.since}-{found.until}.csv"
    return as_csv(found.rows())


async def _whose(call: Call, project: str, sees_all: bool) -> str | None:
    if project and call.caller.admin:
        with suppress(NotFound):  # history outlasts a project
            return await quotas.identify(call, project)
    return call.caller.acting_for(project) if project or not sees_all else None


def _day(name: str, text: str) -> date | None:
    try:
        return date.fromisoformat(text.strip()) if text else None
    except ValueError:
        raise Invalid(f"{name}: {text!r} is not a day. Write 2027-01-31.") from None


def _moment(name: str, text: str) -> tuple[float, float]:
    """When the day, hour, minute or second that was typed begins, and how much later its last instant is."""
    try:
        time = datetime.fromisoformat(typed := text.strip().upper())
    except ValueError:
        raise Invalid(f"{name}: {text!r} is not a day or a time. Write 2027-01-31 or 2027-01-31T14:30.") from None
    clock = re.search(r"[T ]([\d:.,]+)", typed)
    length = {0: usage.DAY, 2: 3600, 4: 60, 6: 1}.get(len(clock[1].replace(":", "")) if clock else 0, 1e-6)
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp(), length - 1e-6


_USAGE = ("splice:usage:read", READER)
ROUTES = (
    Route("GET", "/history", list_history, ("splice:history:read", READER)),
    Route("GET", "/usage", get_usage, _USAGE),
    Route("GET", "/usage.csv", get_usage_csv, _USAGE, media="text/csv; charset=utf-8"),
)
