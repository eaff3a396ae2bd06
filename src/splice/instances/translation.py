"""The one translator from a flavor to request groups. Pure.

A hypervisor's root has VCPU, MEMORY_MB and DISK_GB for the whole host, which is all that a guest without NUMA asks for.
Each node below it has classes of its own, of which a guest with NUMA takes its share as well.
"""

import re
from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from splice.instances import specs
from splice.instances.records import Flavor
from splice.instances.specs import GuestCell
from splice.model import profile
from splice.model.errors import Invalid, suggestion
from splice.model.memo import Memo
from splice.model.profile import MAX_UNITS, Spec
from splice.model.provider import DISABLED
from splice.model.request import Group, Request

HYPERVISOR = "CUSTOM_SPLICE_HYPERVISOR"
CELL = "CUSTOM_NUMA_CELL"  # a consumer may have one of a node, which keeps a guest's cells on different nodes
NODE_VCPU, NODE_MEMORY, PAGES = "CUSTOM_NUMA_VCPU", "CUSTOM_NUMA_MEMORY_MB", "CUSTOM_HUGE_MB_IN_KIB_"
ON_NODE, ON_SOCKET, ON_NO_NODE = "CUSTOM_NUMA_NODE_", "CUSTOM_NUMA_SOCKET_", "CUSTOM_NUMA_NODE_UNKNOWN"


class Catalog(Protocol):
    """What translation needs to know of the devices and profiles that there are."""

    def units_each(self, resource_class: str) -> int: ...
    def device_traits(self, resource_class: str) -> set[str]: ...
    def profile_groups(self, name: str) -> tuple[Spec, ...]: ...
    def enrich(self, group: Group, spec: Spec) -> Group: ...


class Want(Struct, frozen=True):
    """What one provider is to give. Those that stand for one group of a flavor or profile share its name."""

    name: str
    group: Group
    spec: Spec  # with its share of the amounts
    profile: str = ""
    number: int = 0  # of the group in its profile
    cell: int | None = None  # the guest node that it hangs on
    grant: int = 0  # 0 for the flavor's own


class Translation(Struct, frozen=True):
    host: Group
    cells: tuple[GuestCell, ...]
    wants: tuple[Want, ...]
    topology: tuple[int, int, int]
    pages: str
    affinity: str | None
    isolate: bool
    ties: dict[int, str] = {}  # cells that must be on the node with this trait

    def cell_groups(self, page_kib: int, traits: frozenset[str] = frozenset()) -> list[Group]:
        memory, groups = f"{PAGES}{page_kib}" if page_kib else NODE_MEMORY, []
        for number, cell in enumerate(self.cells):
            pinned = len(cell.dedicated)
            amounts = {CELL: 1, NODE_VCPU: len(cell.cpus) - pinned, "PCPU": pinned, memory: cell.memory_mb}
            required = (traits,) * bool(traits) + ((frozenset([self.ties[number]]),) if number in self.ties else ())
            groups.append(Group(f"node.{number}", {k: n for k, n in amounts.items() if n}, required))
        return groups

    def request(self, page_kib: int, cell_traits: frozenset[str], device_traits: frozenset[str]) -> Request:
        """With cells and devices each on a provider that has one of these traits, if there are any."""
        host = {name: n for name, n in self.host.resources.items() if not (page_kib and name == "MEMORY_MB")}
        groups = [replace(self.host, resources=host)] if host else []
        groups += self.cell_groups(page_kib, cell_traits)
        hung: dict[int, set[str]] = {}
        for want in self.wants:
            near = (device_traits,) if device_traits and want.group.ours else ()
            groups.append(replace(want.group, required=want.group.required + near))
            if want.cell is not None:
                hung.setdefault(want.cell, {f"node.{want.cell}"}).add(want.group.suffix)
        required, forbidden = frozenset([HYPERVISOR]), frozenset([DISABLED])
        if not host:  # all is on nodes, so the root is asked for the host's traits directly
            required, forbidden = required.union(*self.host.required), forbidden | self.host.forbidden
        return Request(tuple(groups), self.isolate, required, forbidden, tuple(map(frozenset, hung.values())))


@Memo
def translate(flavor: Flavor, catalog: Catalog) -> Translation:
    """Raises `Invalid` for specs that contradict each other."""
    given, cells = flavor.properties, specs.cells(flavor)
    named: dict[str, Spec] = {}
    for key, value in given.items():
        if match := specs.GROUP_KEY.fullmatch(key):
            named.setdefault(match[2], {})[f"{match[1]}:{match[3]}"] = value
    asked = {name for spec in named.values() for name in profile.amounts(spec)}
    if cells and (keys := [key for key in given if re.fullmatch("resources.*:MEMORY_MB|resources.+:VCPU", key)]):
        raise Invalid(f"{keys[0]}: a guest with NUMA nodes takes CPUs and memory from them. Remove this key.")
    plain = named.pop("", {})
    shared = flavor.vcpus - sum(len(cell.dedicated) for cell in cells)
    base = {"VCPU": shared, "MEMORY_MB": flavor.ram, "DISK_GB": flavor.disk}
    amounts = {name: n for name, n in base.items() if name not in asked} | profile.amounts(plain)
    amounts |= {"VCPU": shared, "PCPU": 0} if cells else {}
    if cells and int(plain.get("resources:VCPU", shared)) != shared:
        raise Invalid(f"resources:VCPU: the guest has {shared} shared CPUs. Make them agree, or remove this key.")

    # A trait without a suffix goes to the devices that can have it, and otherwise to the host.
    traits = {key: value for key, value in plain.items() if key.startswith("trait:")}
    wants, of_host = list[Want](), dict(traits)
    for name in [name for name, n in amounts.items() if n and catalog.units_each(name)]:
        known = catalog.device_traits(name) if traits else ()
        own = {key: value for key, value in traits.items() if value == "forbidden" or key[6:] in known}
        of_host = {key: value for key, value in of_host.items() if value == "forbidden" or key not in own}
        wants += split(name, {f"resources:{name}": str(amounts.pop(name)), **own}, catalog)
    for suffix, spec in named.items():
        if not any(profile.amounts(spec).values()):
            raise Invalid(f"The group {suffix} asks for nothing. Add resources{suffix}:CLASS=1, or remove its keys.")
        wants += split(suffix, {key: value for key, value in spec.items() if value.strip("0")}, catalog)
    if specs.PROFILE in given:
        wants += of_profile(given[specs.PROFILE], catalog)
    host = replace(profile.as_group(of_host, ""), resources={k: n for k, n in amounts.items() if n}, ours=False)
    if not (host.resources or cells or wants):
        raise Invalid("The flavor asks for nothing. Remove a resources: key whose value is 0.")
    return Translation(
        host,
        cells,
        _hung(flavor, wants, len(cells)),
        specs.topology(flavor, cells),
        given.get(specs.PAGES, "small"),
        given.get(specs.AFFINITY, "legacy") if cells else None,
        given.get("group_policy") == "isolate",
    )


def of_profile(name: str, catalog: Catalog, grant: int = 0) -> list[Want]:
    return [
        replace(want, profile=name, number=number, grant=grant, group=replace(want.group, ours=True))
        for number, spec in enumerate(catalog.profile_groups(name))
        for want in split(f"profile.{number}", spec, catalog, f"/{grant}")
    ]


def split(name: str, spec: Spec, catalog: Catalog, mark: str = "") -> list[Want]:
    """A group that asks for several of a class of which each device has one stands for that many groups."""
    group = profile.as_group(spec, "")
    ours = any(map(catalog.units_each, group.resources))
    if ours and sum(group.resources.values()) > MAX_UNITS:
        raise Invalid(f"The group {name} asks for more than {MAX_UNITS} units. Ask for fewer.")
    (first, count), *others = group.resources.items()
    amounts = [{first: 1}] * count if not others and catalog.units_each(first) == 1 else [group.resources]
    spec = spec | {f"resources:{each}": str(amount) for each, amount in amounts[0].items()}
    group = catalog.enrich(replace(group, suffix=name, resources=amounts[0], ours=ours), spec)
    return [Want(name, replace(group, suffix=f"{name}#{copy}{mark}"), spec) for copy in range(len(amounts))]


def _hung(flavor: Flavor, wants: Sequence[Want], cells: int) -> tuple[Want, ...]:
    places, names = dict[str, int](), list(dict.fromkeys(want.name for want in wants))
    for cell, listed in specs.by_node(flavor, specs.DEVICES).items():
        key = f"{specs.DEVICES}.{cell}"
        if cell >= cells:
            raise Invalid(f"{key}: the guest has no node {cell}. Raise {specs.NODES}.")
        for name in re.split(r"[\s,]+", listed):
            if name not in names:
                hint = suggestion(name, names, 1) or f" Its groups are: {', '.join(names) or 'none'}."
                raise Invalid(f"{key}: the flavor has no group {name!r}.{hint}")
            if places.setdefault(name, cell) != cell:
                raise Invalid(f"{key}: the group {name} is on node {places[name]} too. Make two groups of it.")
    return tuple(replace(want, cell=places.get(want.name)) for want in wants)
