"""For how long each project held units of each class.

Each day is summed up once, after it has ended, so that a report reads one entry for a project and a day.
"""

from collections import defaultdict
from datetime import UTC, date, datetime
from typing import NamedTuple
from weakref import WeakKeyDictionary

from splice.chronicle import Usage, Use
from splice.devices import history
from splice.devices.state import State
from splice.model.errors import Invalid

DAY = 86400
_SKEW = 300  # seconds by which another server's clock may be behind
_NEVER = 2.0**40  # not every database has infinity
_EPOCH = date(1970, 1, 1)
Sums = defaultdict[tuple[str, str], float]  # seconds by project and class


class _Tally(NamedTuple):
    day: float
    until: float
    sums: Sums


_tallies = WeakKeyDictionary[State, _Tally]()


async def report(state: State, project: str | None, since: date | None, until: date | None) -> Usage:
    """From the first of the month until today, unless days are given."""
    today = datetime.fromtimestamp(state.clock(), UTC).date()
    until = until or max(today, since or today)
    since = since or until.replace(day=1)
    if until < since:
        raise Invalid(f"since: {since} is after until, {until}. Swap them.")
    start, end = (since - _EPOCH).days * DAY, (until - _EPOCH).days * DAY + DAY
    summed = min(end, max(start, await _summed_until(state)))
    sums, seen, marker = await _count(state, project, summed, end), set(), None
    while entries := await state.days.read("use", project, start, summed - 1, marker, 1000):
        for entry in entries:
            if (entry.project, entry.time) not in seen:  # two servers may have summed up the same day
                seen.add((entry.project, entry.time))
                for name, seconds in entry.body.items():
                    sums[entry.project or "", name] += seconds
        marker = entries[-1].marker
    return Usage(since, until, tuple(Use(*key, round(seconds / 3600, 6)) for key, seconds in sorted(sums.items())))


async def sum_up(state: State) -> None:
    """Log the sums of the days that have ended since the last call, by whichever server."""
    while (day := await _summed_until(state)) + DAY + _SKEW < state.clock():
        await state.store.write(_log_day, state, day, await _count(state, None, day, day + DAY))


def _log_day(tx: State, day: float, sums: Sums) -> None:
    projects = defaultdict[str, dict[str, float]](dict)
    for (project, name), seconds in sums.items():
        projects[project][name] = seconds
    for project, classes in projects.items():
        tx.days.append("use", project, day, classes)
    tx.days.append("done", None, day, {})


async def _summed_until(state: State) -> float:
    for entry in await state.days.read("done", limit=1):
        return entry.time + DAY
    return min((host.created for host in state.hosts.rows.values()), default=state.clock()) // DAY * DAY


async def _count(state: State, project: str | None, start: float, end: float) -> Sums:
    sums: Sums = defaultdict(float)
    if start >= end:
        return sums
    await state.store.fresh()
    now, counted = min(end, state.clock()), set()
    for unit in history.lasting_units(state, None, project):
        if unit.arq and history.WHAT[unit.state] == "held":
            counted.add(unit.uuid)  # it may be released, and so logged, while the log is read
            if (seconds := now - max(start, history.began(unit))) > 0:
                sums[state.arqs[unit.arq].project, unit.shape] += seconds
    tally = _tallies.get(state)
    if tally and tally.day == start and tally.until <= end:
        for key, seconds in tally.sums.items():
            if project in (None, key[0]):
                sums[key] += seconds
        return await _add_ended(state, sums, project, start, end, tally.until, _NEVER, counted)
    return await _add_ended(state, sums, project, start, end, start, _NEVER, counted)


async def tally_today(state: State) -> None:
    """Sum up in memory what has ended since the last whole day, so that a report reads little of the log."""
    until = state.clock() - _SKEW
    day, old = await _summed_until(state), _tallies.get(state)
    since, sums = (old.until, old.sums.copy()) if old and old.day == day else (day, defaultdict(float))
    if since < until:
        _tallies[state] = _Tally(day, until, await _add_ended(state, sums, None, day, until, since, until, set()))


async def _add_ended(
    state: State, sums: Sums, project: str | None, start: float, end: float, since: float, until: float, but: set[str]
) -> Sums:
    """Add what lies between `start` and `end` of the spans that ended from `since` and before `until`."""
    async for _, span in history.logged(state, None, project, since - 1, until + 1):  # times are rounded in spans
        if span.what == "held" and span.until and since <= span.until.timestamp() < until and span.unit not in but:
            seconds = min(end, span.until.timestamp()) - max(start, span.since.timestamp())
            if seconds > 0:
                sums[span.project or "", span.resource_class or ""] += seconds
    return sums
