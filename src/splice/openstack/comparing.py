"""Reading an import back: where Splice's state differs from the source's."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from splice.devices.lifecycle import ArqState
from splice.devices.state import State
from splice.model.provider import OWNER
from splice.snapshot import Snapshot

Pairs = dict[str, tuple[object, object]]  # by field: the source's value and ours


def differences(state: State, old: Snapshot) -> list[str]:
    kinds: list[tuple[str, Mapping[str, Any], Mapping[str, Any], Callable[[Any, Any], Pairs]]] = [
        ("profile", old.profiles, state.profiles.rows, _same("name", "description", "groups")),
        ("device", old.devices, state.devices.rows, lambda a, b: {"host": (a.host, state.hosts[b.host].name)}),
        ("deployable", old.deployables, state.deployables.rows, _same("device", "provider", "number")),
        ("attribute", old.attributes, state.attributes.rows, _same("deployable", "key", "value")),
        ("ARQ", old.arqs, state.arqs.rows, _arq),
    ]
    if not state.foreign_placement:
        ours = {uuid: p for uuid, p in state.providers.rows.items() if uuid in old.providers or not p.budget}
        consumer = _same("project", "user", "allocations", "type", "generation")
        kinds += [
            ("provider", old.providers, ours, _provider),
            ("consumer", old.consumers, state.consumers.rows, consumer),
        ]
    lost = [name for name in old.traits if name not in state.traits] + [
        n for n in old.classes if n not in state.classes
    ]
    return [f"{name} is not in Splice" for name in lost] + [line for kind in kinds for line in _compare(*kind)]


def _compare(
    kind: str, theirs: Mapping[str, Any], ours: Mapping[str, Any], pairs: Callable[[Any, Any], Pairs]
) -> Iterator[str]:
    for uuid in sorted(theirs.keys() | ours.keys()):
        if uuid not in theirs or uuid not in ours:
            yield f"{kind} {uuid} is only in {'Splice' if uuid in ours else 'the source'}"
            continue
        for field, (there, here) in pairs(theirs[uuid], ours[uuid]).items():
            if there != here:
                yield f"{kind} {uuid}: {field} is {there} in the source, and {here} in Splice"


def _same(*fields: str) -> Callable[[Any, Any], Pairs]:
    return lambda old, new: {field: (getattr(old, field), getattr(new, field)) for field in fields}


def _provider(old: Any, new: Any) -> Pairs:
    """A device's provider gains OWNER_CYBORG, and reserves whatever its agent has not yet reported."""
    pairs = _same("name", "parent", "root", "generation", "inventories")(old, new)
    if new.budget:
        totals = [
            {name: each.inventories[name].total for name in old.inventories if name in each.inventories}
            for each in (old, new)
        ]
        pairs["inventories"] = totals[0], totals[1]
    traits = sorted(old.traits | {OWNER} if new.budget else old.traits), sorted(new.traits)
    return pairs | {"traits": traits, "aggregates": (sorted(old.aggregates), sorted(new.aggregates))}


def _arq(old: Any, new: Any) -> Pairs:
    bound = bool(old.instance and old.handle)
    pairs = _same("profile", "group", *("instance", "provider", "handle_uuid") * bound)(old, new)
    handles = (old.handle if bound else None), new.handle
    return pairs | {"bound": (bound, new.state is ArqState.BOUND), "handle": handles}
