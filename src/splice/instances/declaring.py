"""Making functions, profiles, flavors and quotas as they are declared, through the operations that make each alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import blake2b
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from splice.declaration import Declaration, Difference, Edit, Kind
from splice.devices import functions, limits, profiles
from splice.hosting import FlavorSpec
from splice.instances import flavor_warnings, flavors
from splice.instances.state import GuestState
from splice.model import profile as specs
from splice.model.errors import Conflict, Invalid, SpliceError
from splice.model.problems import Problems
from splice.model.text import printable
from splice.protocol import ProfileSpec
from splice.store.store import Rehearsed
from splice.store.table import Table

_DOUBTED = 20  # objects; each costs a look at the whole fleet


class _Sort(NamedTuple):
    table: Table[Any]
    key: Callable[[str], str]  # equal for two names of one object
    declare: Callable[[GuestState, Any], object]
    delete: Callable[[GuestState, str], None]


def apply(
    tx: GuestState, wanted: Declaration, ids: Mapping[str, str], prune: bool, dry_run: bool, expect: str
) -> Difference:
    """A refusal begins with the kind and name of the object that it is about. `ids` has each project's, as typed."""
    sorts: dict[Kind, _Sort] = {  # each may refer to those before it
        "function": _Sort(tx.functions, functions.class_of, _function, functions.delete),
        "profile": _Sort(tx.profiles, str, _profile, lambda tx, name: profiles.delete(tx, [name])),
        "flavor": _Sort(tx.flavors, str, _flavor, flavors.delete),
        "quota": _Sort(
            tx.quotas.table,
            lambda project: ids.get(project, project),
            lambda tx, spec: limits.change(tx, ids[spec.project], spec.limits, None),
            limits.delete,
        ),
    }
    declared = {kind: given for kind in sorts if (given := getattr(wanted, kind)) is not None}

    def present() -> dict[tuple[Kind, str], Any]:
        return {(kind, sorts[kind].key(_name(each))): each for kind in declared for each in sorts[kind].table.all()}

    before, named = present(), set[tuple[Kind, str]]()
    for kind, given in declared.items():
        problems = Problems()
        for spec in given:
            with problems.collect(_format_prefix(kind, _name(spec))):
                if (key := (kind, sorts[kind].key(_name(spec)))) in named:
                    raise Invalid("it is declared twice. Keep one.")
                named.add(key)
                sorts[kind].declare(tx, spec)
        problems.raise_all()  # later kinds may refer to these objects, and would only add consequent errors
    for key, record in reversed(before.items()) if prune else ():
        if key not in named:
            with about(key[0], _name(record)):
                sorts[key[0]].delete(tx, _name(record))
    after = present()
    changed = [(key[0], before.get(key), after.get(key)) for key in after | before]
    changed = [each for each in changed if _all_of(each[1]) != _all_of(each[2])]
    edits = tuple(_edit(*each) for each in changed)
    digest = blake2b(msgspec.json.encode(edits), digest_size=16).hexdigest()
    if expect and expect != digest:
        raise Conflict("The server has changed since the difference was shown, so nothing was applied. Run it again.")
    fresh = islice(((kind, new) for kind, _, new in changed if new), _DOUBTED)
    doubts = tuple(f"{kind} {_name(new)}: {doubt}" for kind, new in fresh for doubt in _doubts(tx, kind, new))
    doubts += tuple(_list_flavor_warnings(tx, wanted.flavor or (), edits))
    difference = Difference(edits, len(named) - sum(edit.action != "delete" for edit in edits), digest, doubts)
    if dry_run or not edits:
        raise Rehearsed(difference)
    return replace(difference, applied=True)


def _function(tx: GuestState, spec: Any) -> None:
    functions.declare(tx, spec, anew=True)


def _profile(tx: GuestState, spec: ProfileSpec) -> None:
    """It keeps its uuid, which Nova's queries carry."""
    if (old := tx.profile_named(spec.name)) is None:
        profiles.create(tx, spec.name, spec.groups, spec.description)
    elif specs.clean_groups(spec.groups, tx.classes.names(), tx.traits.names()) == old.groups:
        tx.profiles.put(replace(old, description=spec.description))
    else:
        users = [f"port {port.name}" for port in tx.ports.all() if port.profile == old.name]
        if count := sum(arq.profile == old.name for arq in tx.arqs.rows.values()):
            users.append(f"{count} accelerator requests")
        if users:
            raise Conflict(
                f"its groups cannot change while it is in use by {users[-1]}. Give the new one another name."
            )
        tx.profiles.drop(old)
        tx.profiles.put(
            replace(profiles.create(tx, spec.name, spec.groups, spec.description, old.uuid), created=old.created)
        )


def _flavor(tx: GuestState, spec: FlavorSpec) -> None:
    """Instances keep their own copy."""
    if old := tx.flavors.get(spec.name):
        tx.flavors.drop(old)
    flavors.create(tx, spec)


def _list_flavor_warnings(state: GuestState, declared: Iterable[FlavorSpec], edits: Iterable[Edit]) -> Iterator[str]:
    changed_names = {edit.name for edit in edits if edit.kind == "flavor"}
    for spec in declared:
        if spec.name in changed_names:
            warnings = flavor_warnings.list_input_warnings(state, spec, state.flavor(spec.name))
            yield from (_format_prefix("flavor", spec.name) + warning for warning in warnings)


def _format_prefix(kind: Kind, name: str) -> str:
    return f"{kind} {printable(name)}: "


def _doubts(state: GuestState, kind: Kind, record: Any) -> Iterable[str]:
    if kind == "flavor":
        return flavor_warnings.list_fleet_warnings(state, record)
    return limits.doubts(state, record.project, record.limits) if kind == "quota" else profiles.warnings(state, record)


def _name(each: Any) -> str:
    return str(each.name if hasattr(each, "name") else each.project)


def _lines(record: Any) -> list[str]:
    """All that a declaration sets, in an order that does not depend on how it was written."""
    names = ("vcpus", "ram", "disk", "description", "disabled")
    fields = [f"{name}: {value}" for name in names if (value := getattr(record, name, 0))]
    if (projects := getattr(record, "projects", None)) is not None:
        fields.append(f"projects: [{', '.join(projects)}]")
    pairs = getattr(record, "properties", {}) | getattr(record, "limits", {})
    groups = (
        ",".join(f"{key}={value}" for key, value in sorted(each.items())) for each in getattr(record, "groups", ())
    )
    fields += [f"{key}={'unlimited' if value is None else value}" for key, value in sorted(pairs.items())]
    return fields + [f"group {number}: {group}" for number, group in enumerate(groups)]


def _all_of(record: Any) -> list[str]:
    """A function is the same one under another spelling of its name."""
    return [f"name: {_name(record)}", *_lines(record)] if record else []


def _edit(kind: Kind, old: Any, new: Any) -> Edit:
    was, now = map(_all_of if old and new else _lines, (old, new))
    removed, added = (tuple(line for line in one if line not in other) for one, other in ((was, now), (now, was)))
    return Edit(kind, _name(new or old), "change" if old and new else "create" if new else "delete", removed, added)


@contextmanager
def about(kind: Kind, name: str) -> Iterator[None]:
    try:
        yield
    except SpliceError as error:
        raise error.reworded(f"{_format_prefix(kind, name)}{error}") from None
