"""Requests: choosing a host, claiming and binding a profile's devices in one step."""

from msgspec.structs import replace

from splice.devices import arqs, explaining, limits, profiles, wishes
from splice.devices.records import Arq, Host
from splice.devices.state import State, new_uuid
from splice.devices.tokens import Caller
from splice.model import profile as specs
from splice.model.errors import Conflict, Invalid, NotFound
from splice.model.profile import Profile
from splice.model.request import Group, Request
from splice.solver.candidates import Answer, solve
from splice.solver.knobs import Question


def create(tx: State, name: str, hostname: str | None, uuid: str | None, caller: Caller) -> list[Arq]:
    """With the uuid of a request that exists, return that one."""
    profile, uuid = tx.profile(name), uuid or new_uuid()
    named = None if hostname is None else tx.host(hostname)
    if (found := tx.arqs_of_instance(uuid)) or tx.consumers.get(uuid):
        same = all(_of_request(arq) and arq.profile == profile.name for arq in found)
        same = same and all(caller.may_access(arq.project, arq.user) for arq in found)
        if found and same and (named is None or found[0].hostname == named.name):
            return found
        raise Conflict(f"uuid: {uuid} is in use for something else. Leave it out to get a new one.")
    answer = _choose(tx, profile, named, caller.project)
    shares = sorted(answer.allocations(answer.candidates[0]), key=lambda each: each[0])
    numbers = {suffix: int(suffix.partition("_")[0]) for suffix, _, _ in shares}
    asked = {suffix: specs.amounts(profile.groups[number]) for suffix, number in numbers.items()}
    for suffix, resource_class, deployable, among in wishes.units(tx, shares, asked):
        host = tx.hosts[tx.devices[deployable.device].host]
        arq = replace(arqs.blank(tx, profile, numbers[suffix], resource_class, caller), native=True, by_nova=False)
        arqs.hold(tx, arq, deployable, host.name, uuid, among=among)
    return tx.arqs_of_instance(uuid)


def find(state: State, uuid: str, caller: Caller) -> list[Arq]:
    """By its uuid, or by enough of that to tell it from the caller's others."""
    uuid = uuid.strip().lower()
    found = state.arqs_of_instance(uuid)
    if not found and 4 <= len(uuid) < 36:
        mine = state.arqs.all() if caller.admin else state.arqs_of_project(caller.project)
        if len(like := {a.instance or "" for a in mine if _of_request(a) and (a.instance or "").startswith(uuid)}) > 1:
            raise Invalid(f"{uuid} could be {' or '.join(sorted(like)[:3])}. Give more of the uuid.")
        found = [arq for each in like for arq in state.arqs_of_instance(each)]
    if not any(_of_request(arq) and caller.owns(arq.project) for arq in found):
        raise NotFound(f"There is no request {uuid}. `splice request list` shows them.")
    caller.check_creator(found[0].user, f"request {found[0].instance}")
    return found


def delete(tx: State, uuid: str, caller: Caller) -> None:
    for arq in find(tx, uuid, caller):
        arqs.remove(tx, arq)


def _of_request(arq: Arq) -> bool:
    return arq.native and not arq.guest


def way(state: State, profile: Profile, host: Host | None = None) -> Request:
    return Request(tuple(group for n in range(len(profile.groups)) for group in _wish(state, profile, n, host)))


def question(state: State, profile: Profile) -> Question:
    return Question(f"profile {profile.name}", [way(state, profile)], notes=wishes.lacks(state, profile.groups))


def _choose(tx: State, profile: Profile, host: Host | None, project: str | None) -> Answer:
    request = way(tx, profile, host)
    for groups in (limits.steered(tx, request.groups, project), request.groups) if host is None or host.root else ():
        if groups and (answer := solve(tx.forest, replace(request, groups=groups), 1)).candidates:
            return answer
    raise explaining.refusal(tx, question(tx, profile), host)


def _wish(state: State, profile: Profile, number: int, host: Host | None) -> list[Group]:
    """The solver groups for one group of a profile. Their suffixes sort in its order."""
    spec = profile.groups[number]
    group = replace(specs.as_group(spec, f"{number:03}_"), in_tree=host.root if host else None)
    group = wishes.enrich(state, group, spec)
    if count := profiles.whole_devices(state, spec):
        one = dict.fromkeys(group.resources, 1)
        return [replace(group, suffix=f"{group.suffix}{copy:03}", resources=one) for copy in range(count)]
    return [group]
