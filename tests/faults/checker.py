"""Judge a fault run from its two records: what clients were told, and what happened to the hardware.

Usage: python tests/faults/checker.py FOLDER

It imports nothing of Splice, and nothing of the run. All times are from one monotonic clock. A call that got no answer,
or a 5xx, may take effect at any later time or never.

A restore may take back what was written after its backup began, and work on those subjects may fail. It excuses nothing
that happens to the hardware. A card is known by the address that it had at first.
"""

import json
import re
import sys
from collections import Counter, defaultdict
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

KINDS = {
    "twice": "a unit was held twice",
    "dirty": "a unit was reused dirty",
    "lost": "something acknowledged was lost",
    "stale": "a read was stale",
    "leaked": "something was left at the end",
    "failed": "something failed that no fault explains",
}
ARQS = "/accelerator/v2/accelerator_requests"
SUBJECT = re.compile(r"/(requests|instances|allocations|accelerator_requests)(?:/([^/]+))?(?:/(\w+))?$")
WHOLE = {"PGPU", "CUSTOM_SSD", "CUSTOM_PF"}  # classes whose unit is the whole card
SOME_VF = "a VF of "  # what a claim has, until it is bound
WORK = [
    *("POST /v1/requests", "DELETE /v1/requests", "PUT /placement/allocations", "DELETE /placement/allocations"),
    *(f"PATCH {ARQS}", f"DELETE {ARQS}", "POST /v1/instances", "POST /v1/instances/resize", "DELETE /v1/instances"),
]
IN_PROGRESS = ("busy", "preparing", "BindStarted")
CONFIRM_AFTER = 86400  # seconds of the servers' clocks, after which a resize or a move is confirmed automatically
ANY = object()


class Violation(NamedTuple):
    kind: str
    detail: str


class Fact(NamedTuple):
    """A value that was written or seen at some moment between two times."""

    start: float
    end: float
    value: Any
    written: bool
    call: str


class Tenure(NamedTuple):
    """Between these times, the holder had been told that the part was its own, and had not begun to give it up."""

    start: float
    end: float
    holder: str
    part: str


class Restore(NamedTuple):
    """The state is that of some moment of the backup, from some moment of the restore. Then every host reports."""

    backup_start: float
    backup_end: float
    start: float
    end: float
    reported: float


class Addresses:
    """Which card a host had at each address, at each time."""

    def __init__(self, events):
        self._renumberings = defaultdict(list)  # by host: [start, when its agent had reported, original buses]
        for event in events:
            if event["event"] == "renumbered":
                self._renumberings[event["host"]].append([event["time"], inf, event["original_buses"]])
            elif event["event"] == "reported":
                self._renumberings[event["host"]][-1][1] = event["time"]

    def list_renumberings(self):
        return [(start, reported) for entries in self._renumberings.values() for start, reported, _ in entries]

    def identify_parts(self, call, host, parts):
        """Return (host, original address) for `parts`, or None while the server cannot know the host's addresses."""
        buses = {}
        for start, reported, original_buses in self._renumberings[host]:
            if call["start"] > reported:
                buses = original_buses
            elif call["end"] > start:
                return None
        return {(host, replace_bus(part, buses)) for part in parts}


def replace_bus(part, buses):
    """Return `part` with its PCI bus replaced by the one that `buses` maps it to. An mdev's UUID has no bus."""
    return re.sub("(?<=^0000:)..", lambda match: buses.get(match[0], match[0]), part)


def check(history, hardware):
    hardware = sorted(hardware, key=lambda event: event["time"])
    ending = next(n for n, line in enumerate(history) if line.get("phase") == "end")
    calls = [line for line in history if "path" in line]
    subjects = defaultdict(list)
    for call in calls:
        for subject in _subjects(call):
            subjects[subject].append(call)
    layout = {event["host"]: event for event in hardware if event["event"] == "first"}
    restores = [Restore(*line["backup"], *line["restore"], line["reported"]) for line in history if "restore" in line]
    rollbacks = defaultdict(list)  # by UUID, the restores that may have changed the subject
    for (_, uuid), own_calls in subjects.items():
        rollbacks[uuid] += [each for each in restores if _may_have_changed(own_calls, each.backup_start, each.end)]
    addresses = Addresses(hardware)
    long_steps = [line for line in history if abs(line.get("server_clock_step", 0)) >= CONFIRM_AFTER]
    return [
        *_registers(subjects, rollbacks, long_steps),
        *_tenures(subjects, calls, layout, rollbacks, addresses),
        *_hardware(hardware, layout),
        *_find_second_copies(hardware),
        *_guests(subjects, hardware, rollbacks, addresses),
        *_failures(history, subjects, calls, rollbacks, addresses),
        *_find_unexplained_removals(hardware, rollbacks),
        *_leaks(history[:ending], history[ending:], hardware, layout),
    ]


def _subjects(call):
    """What a call is about, as (collection, uuid)."""
    if not (match := SUBJECT.search(call["path"])):
        return []
    collection, uuid, _ = match.groups()
    if uuid or call["method"] == "GET":
        return [(collection, uuid)] if uuid else []
    if collection != "accelerator_requests":
        return [(collection, call["body"]["uuid"])]
    made = [arq["uuid"] for arq in call["answer"]["arqs"]] if call["status"] == 201 else []
    return [(collection, uuid) for uuid in (call["body"] if call["method"] == "PATCH" else made)]


def _unknown(call):
    """A 503 that says that nothing was changed is taken at its word."""
    return not 0 < call["status"] < 500 and not re.search("no_database|Nothing was changed", str(call["answer"]))


def _may_have_changed(calls, start, end):
    """Whether the subject of `calls` may have changed between `start` and `end`."""
    writes = [call for call in calls if call["method"] != "GET" and (call["status"] < 300 or _unknown(call))]
    writes = [call for call in writes if call["start"] < end]
    last_write = max((inf if _unknown(call) else call["end"] for call in writes), default=None)
    if last_write is None:
        return False
    # Its host may have been working on it, unless a read showed that it had finished.
    return not any(
        call["method"] == "GET"
        and last_write < call["start"]
        and call["end"] < start
        and (call["status"] == 404 or (call["status"] == 200 and call["answer"].get("state") not in IN_PROGRESS))
        for call in calls
    )


def _name(call):
    return f"{call['method']} {call['path']} ({call['status']} from server {call['server']} at {call['end']:.3f})"


def _parts(view):
    handles = [binding["handle"] for binding in view["bindings"] if binding["handle"]]
    return frozenset(handle.get("uuid") or handle["address"] for handle in handles)


def _amounts(allocations):
    return {provider: each["resources"] for provider, each in allocations.items()}


# Nothing acknowledged is lost, and no read is stale: each field of each subject behaves as one register.


def _effects(collection, call):
    """The fields that a call writes, unless it is refused, and those that its answer shows."""
    method, status, body, answer = (call[key] for key in ("method", "status", "body", "answer"))
    action = SUBJECT.search(call["path"])[3]
    if collection == "allocations":
        if method == "GET":
            return {}, {"allocations": _amounts(answer["allocations"])} if status == 200 else {}
        seen = {"allocations": {}} if (method, status) == ("DELETE", 404) else {}
        return {"allocations": _amounts(body["allocations"]) if body else {}}, seen
    seen = {"exists": False} if status == 404 else {"exists": True} if 0 < status < 300 and method != "POST" else {}
    if method == "DELETE":
        return {"exists": False}, seen
    if method == "PATCH":
        return {"target": next(iter(body.values()))[1]["value"]}, seen
    if method == "POST" and not action:
        fresh = {"flavor": body.get("flavor"), "unconfirmed": False, "target": None}
        return {"exists": True} | fresh, seen
    if action:
        return {
            "resize": {"flavor": body.get("flavor"), "unconfirmed": True},
            "move": {"unconfirmed": True},
            "confirm": {"unconfirmed": False},
            "revert": {"flavor": ANY, "unconfirmed": False},
            "attach": {body.get("profile"): True},
            "detach": {body.get("profile"): False},
        }.get(action, {}), seen
    if status == 200 and collection == "accelerator_requests":
        seen["target"] = answer["device_rp_uuid"]
    elif status == 200 and collection == "instances" and answer["state"] != "busy":
        attached = {each["profile"] for each in answer["attachments"]}
        seen |= {"flavor": answer["flavor"], "unconfirmed": bool(answer["unconfirmed"])}
        seen |= {profile: profile in attached for profile in ("vf", "disk", "half")}
    return {}, seen


def _registers(subjects, rollbacks, long_steps):
    for (collection, uuid), calls in subjects.items():
        failed = any(call["status"] == 200 and call["answer"].get("failure") for call in calls)  # it may be undone
        fields = defaultdict(list)
        for call in calls:
            writes, seen = _effects(collection, call)
            if collection == "instances" and call["method"] == "GET" and call["status"] == 200:
                deleting = (call["answer"]["progress"] or {}).get("operation") == "delete"
                seen = {} if deleting else seen  # it stays listed until its host has removed it
            if collection == "instances" and call["method"] == "DELETE" and call["status"] == 202:
                seen = {}
            for field, value in writes.items() if call["status"] < 300 or _unknown(call) else ():
                fields[field].append(
                    Fact(call["start"], inf if _unknown(call) else call["end"], value, True, _name(call))
                )
            for field, value in seen.items():
                fields[field].append(Fact(call["start"], call["end"], value, False, _name(call)))
        for step in long_steps if "unconfirmed" in fields else ():
            if calls[0]["start"] < step["end"] and calls[-1]["end"] > step["start"]:
                fields["unconfirmed"].append(Fact(step["start"], inf, False, True, "the confirmation deadline"))
        for field, facts in fields.items():
            if field == "exists" or not failed:
                facts.append(Fact(-inf, -inf, {} if field == "allocations" else False, True, "the start"))
                for restore in rollbacks[uuid]:
                    facts += _build_restored_facts(restore, facts)
                yield from _register(f"{field} of {uuid}", facts)


def _build_restored_facts(restore, facts):
    """Return a write, during `restore`, of each value that the field may have had during its backup."""
    earlier = [fact for fact in facts if fact.end < restore.backup_start and fact.value is not ANY]
    return [
        Fact(restore.start, restore.end, write.value, True, f"the restore at {restore.end:.3f}")
        for write in facts
        if write.written
        and write.start < restore.backup_end
        and not any(fact.start > write.end and write.value not in (ANY, fact.value) for fact in earlier)
    ]


def _register(name, facts):
    """A read needs a write of its value that nothing else, written or seen, is known to have followed."""
    for read in facts:
        if read.written:
            continue
        newer = [f for f in facts if f.end < read.start and f.value is not ANY and f.value != read.value]
        last = max(newer, key=lambda fact: fact.start, default=None)
        sources = [f for f in facts if f.written and f.start < read.end and f.value in (ANY, read.value)]
        if not any(last is None or source.end >= last.start for source in sources):
            back = last and any(not f.written and f.end > read.end and f.value == last.value for f in facts)
            after = f", after {last.call} had {last.value!r}" if sources else ", which nobody wrote"
            yield Violation(
                "stale" if back or not sources else "lost", f"{name}: {read.call} had {read.value!r}{after}"
            )
            return


# No unit is held twice: in what clients were told, and on the hardware.


def _holdings(collection, call, cards, addresses):
    """The parts that an answer gives to its subject, as (host, part). None if it does not say."""
    status, answer = call["status"], call["answer"]
    if collection == "allocations" and (call["method"], status) in (("GET", 200), ("PUT", 204)):
        claimed = _amounts((answer or call["body"])["allocations"])
        if claimed.keys() - cards.keys():  # `_tenures` reports it
            return None
        places = ((*cards[uuid].rsplit("_", 1), WHOLE & set(amounts)) for uuid, amounts in claimed.items())
        return {(host, card if whole else SOME_VF + card) for host, card, whole in places}
    if collection == "accelerator_requests" and status == 200:
        info = answer["attach_handle_info"]
        parts = ["{domain}:{bus}:{device}.{function}".format(**info)] if info else []
        return addresses.identify_parts(call, answer["hostname"], parts)
    if collection in ("requests", "instances") and status in (200, 201) and answer["state"] not in ("busy", "failed"):
        return addresses.identify_parts(call, answer["host"], _parts(answer))
    return None


def _gives_up(collection, call):
    """Whether a call may end a holding."""
    changes = call["method"] in ("DELETE", "PUT") or SUBJECT.search(call["path"])[3]
    return changes and (call["status"] < 300 or _unknown(call))


def _tenures(subjects, calls, layout, rollbacks, addresses):
    trees = [call["answer"] for call in calls if "resource_providers?" in call["path"] and call["status"] == 200]
    cards = {each["uuid"]: each["name"] for tree in trees for each in tree["resource_providers"]}
    claims = (call["body"] for call in calls if (call["method"], call["status"]) == ("PUT", 204))
    for uuid in sorted({uuid for claim in claims for uuid in claim["allocations"]} - cards.keys()):
        yield Violation("twice", f"provider {uuid} was claimed, and is a second record of some card")
    tenures = defaultdict(set)  # by host and card
    for (collection, uuid), own in subjects.items():
        endings = [call for call in own if _gives_up(collection, call)]
        # Until the hosts have reported, a restored server knows no better than its backup.
        own = [c for c in own if not any(c["end"] > r.start and c["start"] < r.reported for r in rollbacks[uuid])]
        told = [(call, parts) for call in own if (parts := _holdings(collection, call, cards, addresses)) is not None]
        for call, parts in told:
            later = (c["start"] for c in endings if c is not call and (_unknown(c) or c["end"] > call["start"]))
            restored = min((each.start for each in rollbacks[uuid] if each.start > call["start"]), default=inf)
            end = min([*later, restored])
            for then, kept in told if collection != "allocations" else ():
                if then["end"] > restored:
                    continue
                if call["end"] < then["start"] and then["end"] < end and parts - kept:
                    yield Violation("lost", f"{uuid} had {sorted(parts)}, and {_name(then)} gave {sorted(kept)}")
                    break
                if collection != "instances" and call["answer"] == then["answer"]:
                    end = max(end, then["start"])  # a release that got no answer had not happened by then
            for host, part in parts if end > call["end"] else ():
                card = layout[host]["parents"].get(part, part.removeprefix(SOME_VF))
                tenures[host, card].add(
                    Tenure(call["end"], end, (call["answer"] or {}).get("instance_uuid", uuid), part)
                )
    for (host, card), own in tenures.items():
        current, met, vfs = [], set(), list(layout[host]["parents"].values()).count(card)
        for new in sorted(own):
            current = [each for each in current if each.end > new.start]
            others = [each for each in current if each.holder != new.holder]
            crowded = len({each.holder for each in others}) >= vfs
            for old in others:
                if crowded or card in (old.part, new.part) or old.part == new.part != SOME_VF + card:
                    met.add((old.holder, old.part, new.holder, new.part))
            current.append(new)
        for each in sorted(met):
            yield Violation("twice", "On {}, {} was told that it had {}, while {} had {}".format(host, *each))


def _hardware(events, layout):
    """Also: what a guest finds is blank or its own, and what it leaves is still there for as long as it holds it."""
    holders, marked = defaultdict(set), set()
    for event in events:
        host, guest, part, verb = event["host"], event.get("guest"), event.get("part"), event["event"]
        where = f"{part} of {host} at {event['time']:.3f}"
        if verb == "hold":
            parents = layout[host]["parents"]
            kin = {part, parents.get(part), *(vf for vf in parents if parents[vf] == part)}
            for other in {name for each in kin for name in holders[host, each]} - {guest}:
                yield Violation("twice", f"{guest} took {where}, which {other} had")
            holders[host, part].add(guest)
        elif verb == "drop":
            holders[host, part].discard(guest)
            marked.discard((host, part, guest))
        elif verb in ("open", "close"):
            owners = _owners(event["found"])
            if owners - {guest}:
                yield Violation("dirty" if verb == "open" else "twice", f"{guest} found {event['found']!r} on {where}")
            elif not owners and (verb == "close" or (host, part, guest) in marked):
                yield Violation("lost", f"the data of {guest} was wiped from {where}")
            if part in layout[host]["drives"]:
                marked.add((host, part, guest))
        elif verb == "refused":
            kind = "twice" if "busy" in event["error"] else "lost"
            yield Violation(
                kind, f"{guest} could not open {event['parts']} of {host} at {event['time']:.3f}: {event['error']}"
            )


def _find_second_copies(events):
    """No guest runs on two hosts at once."""
    open_parts = defaultdict(set)  # by guest
    for event in events:
        host, guest = event["host"], event.get("guest")
        if event["event"] == "open":
            for other_host in {other for other, _ in open_parts[guest]} - {host}:
                yield Violation("twice", f"{guest} ran on {host} and on {other_host} at {event['time']:.3f}")
            open_parts[guest].add((host, event["part"]))
        elif event["event"] == "close":
            open_parts[guest].discard((host, event["part"]))
        elif event["event"] == "reboot":
            open_parts = defaultdict(
                set, {g: kept for g, parts in open_parts.items() if (kept := {p for p in parts if p[0] != host})}
            )


def _find_unexplained_removals(events, rollbacks):
    """The operator may have to remove a domain only if a restore made the server forget it."""
    for event in events:
        if event["event"] == "removed" and not rollbacks[event["guest"]]:
            yield Violation("leaked", f"the domain of {event['guest']} was left on {event['host']}")


def _owners(content):
    return set(re.findall("<data of (.*?)>", content or ""))


def _guests(subjects, events, rollbacks, addresses):
    """An instance that is at rest has exactly its bindings in its domain, and is on no other host."""
    moves = defaultdict(list)
    for event in events:
        if event["event"] in ("hold", "drop"):
            moves[event["guest"]].append(event)
    for (collection, uuid), calls in subjects.items():
        for call in calls if collection == "instances" else ():
            if call["status"] == 200 and call["answer"]["state"] in ("running", "stopped"):
                expected = addresses.identify_parts(call, call["answer"]["host"], _parts(call["answer"]))
                if expected is None or any(restore.start < call["end"] for restore in rollbacks[uuid]):
                    continue
                if any(
                    _gives_up(collection, c) and c["start"] < call["end"] and (_unknown(c) or c["end"] > call["start"])
                    for c in calls
                ):
                    continue
                last = {
                    (each["host"], each["part"]): each["event"] for each in moves[uuid] if each["time"] < call["end"]
                }
                has = {place for place, verb in last.items() if verb == "hold"}
                if has != expected:
                    yield Violation("lost", f"the domain of {uuid} had {sorted(has)}, unlike {_name(call)}")
                    break


def _is_refusal_after_renumbering(call, failure, subject_calls, addresses):
    """A start is refused while another domain names the card's new address. A moved card counts as dirty, which fails
    the binds that were in progress."""
    intervals = [(start, reported) for start, reported in addresses.list_renumberings() if start < call["end"]]
    if re.search(r"The domain \S+ also names", failure):
        return bool(intervals)
    was_in_progress = any(_may_have_changed(subject_calls, *interval) for interval in intervals)
    return was_in_progress and bool(re.search("does not know has used the unit|BindFailed", failure))


def _failures(history, subjects, calls, rollbacks, addresses):
    """Servers, agents and databases may come and go. Only a restore or a renumbering explains failed work."""
    for line in history:
        if "stuck" in line:
            yield Violation("failed", f"{line['stuck']} never came to an end: {line['last']}")
    blamed = set()
    for call in calls:
        answer = call["answer"] if isinstance(call["answer"], dict) else {}
        failure = answer.get("failure") or (answer.get("state") in ("failed", "BindFailed") and answer)
        if call["status"] == 500 or call["status"] in (400, 401, 403):
            yield Violation("failed", f"{_name(call)}: {call['answer']}")
        elif failure and answer["uuid"] not in blamed:
            if any(restore.start < call["end"] for restore in rollbacks[answer["uuid"]]):
                continue
            if _is_refusal_after_renumbering(call, str(failure), subjects[_subjects(call)[0]], addresses):
                continue
            blamed.add(answer["uuid"])
            yield Violation("failed", f"{_name(call)}: {failure}")


def _leaks(before, after, events, layout):
    fresh = {}  # each host as it was before any client had begun
    for line in before:
        if line.get("phase") == "begin":
            break
        if line.get("status") == 200 and line["path"].startswith("/v1/hosts/"):
            fresh[line["path"]] = line["answer"]
    unanswered = sum((line.get("method"), line.get("path")) == ("POST", ARQS) and _unknown(line) for line in before)
    asked = Counter()
    for call in (line for line in after if line.get("status") == 200 and "/devices/" not in line["path"]):
        left = call["answer"]
        asked[call["server"]] += 1
        if was := fresh.get(call["path"]):
            left = {key: left[key] for key in ("state", "free", "total", "room") if left[key] != was[key]}
        elif call["path"] == ARQS:  # one whose creation got no answer holds nothing, and expires
            left = (
                left["arqs"] if len(left["arqs"]) > unanswered else [a for a in left["arqs"] if a["state"] != "Initial"]
            )
        else:
            left = left["usages" if "usages" in call["path"] else "items"]
        if left:
            yield Violation("leaked", f"{_name(call)}: {str(left)[:400]}")
    last = {event["host"]: event for event in events if event["event"] == "last"}
    if last.keys() != layout.keys() or not layout or min(asked.values(), default=0) <= len(layout):
        yield Violation("failed", "the records do not show every host at the end")
    for host, event in last.items():
        stained = [part for part, content in event["contents"].items() if _owners(content)]
        if left := event["guests"] + event["mdevs"] + stained:
            yield Violation("leaked", f"{host} still has {left}")
        if event["agent"]:
            yield Violation("failed", f"the agent of {host} gave up: {event['agent']}")


def idleness(history, hardware):
    """A run in which nothing worked shows nothing. Each kind of work must succeed often, and some up to the end."""
    phases = [number for number, line in enumerate(history) if "phase" in line]
    calls = [line for line in history[phases[0] : phases[1]] if "path" in line and not line["again"]]
    done = Counter(f"{c['method']} {re.sub('/[-0-9a-f]{36}', '', c['path'])}" for c in calls if 0 < c["status"] < 300)
    for work in WORK:
        if done[work] <= len(calls) // 2000:
            yield Violation("failed", f"{work} succeeded only {done[work]} times in {len(calls)} calls")
    if not any(event["event"] == "open" and event["time"] > calls[len(calls) * 3 // 4]["start"] for event in hardware):
        yield Violation("failed", "no guest got a unit during the last quarter of the calls")


def read(folder):
    """The history and the hardware's events."""

    def lines(paths):
        return [json.loads(line) for path in paths for line in path.read_text().splitlines()]

    return lines([Path(folder) / "history.jsonl"]), lines(Path(folder).glob("*/hardware.jsonl"))


def report(violations):
    for kind, meaning in KINDS.items():
        found = [each.detail for each in violations if each.kind == kind]
        print(f"{len(found):6} times {meaning}", *found[:5], sep="\n         ")


if __name__ == "__main__":
    records = read(sys.argv[1])
    report(found := [*check(*records), *idleness(*records)])
    sys.exit(bool(found))
