"""A flavor's extra specs, checked, with Nova's meaning. Pure."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from msgspec import Struct

from splice import cpus
from splice.instances import descriptive_keys
from splice.instances.records import Flavor
from splice.model import sizes
from splice.model.errors import Invalid, suggestion
from splice.model.problems import Problems
from splice.model.profile import ACCEL_KEYS, check_symbol, resource_class
from splice.model.text import printable

PROFILE, POLICY, MASK, PAGES = "accel:device_profile", "hw:cpu_policy", "hw:cpu_dedicated_mask", "hw:mem_page_size"
NODES, AFFINITY, DEVICES = "hw:numa_nodes", "hw:pci_numa_affinity_policy", "hw:numa_devices"
GROUP_POLICY = "group_policy"
GROUP_KEY = re.compile(r"(resources|trait)([a-zA-Z0-9_-]{0,64}):(.+)")
_TOPOLOGY = ("hw:cpu_sockets", "hw:cpu_cores", "hw:cpu_threads")
_CHOICES = {
    GROUP_POLICY: ("none", "isolate"),
    POLICY: ("shared", "dedicated", "mixed"),
    AFFINITY: ("required", "preferred", "socket", "legacy"),
}
_COUNTS = (NODES, *_TOPOLOGY)
_BY_NODE = ("hw:numa_cpus", "hw:numa_mem", DEVICES)
_KEYS = (*_CHOICES, *_COUNTS, PROFILE, MASK, PAGES)
_NOVAS_ALONE = (  # those that look like a misspelling of ours
    "hw:cpu_thread_policy", "hw:emulator_threads_policy", "hw:cpu_realtime", "hw:cpu_realtime_mask",
    "hw:cpu_max_sockets", "hw:cpu_max_cores", "hw:cpu_max_threads", "hw:mem_encryption",
)  # fmt: skip


class GuestCell(Struct, frozen=True):
    cpus: tuple[int, ...]
    dedicated: tuple[int, ...]
    memory_mb: int


def clean(properties: Mapping[str, object], classes: Collection[str], traits: Collection[str]) -> dict[str, str]:
    """Check each key and value by itself, and report every one that is invalid."""
    cleaned, problems = dict[str, str](), Problems()
    for user_key, user_value in properties.items():
        key, value = normalize_key(user_key), str(user_value).strip()
        with problems.collect(), _about(printable(key)):
            if key not in _KEYS and descriptive_keys.is_descriptive(key, classes, traits):
                key = user_key.strip()
                descriptive_keys.check_description(value)
            else:
                value = _convert_size(key, value)
                _check(key, value, classes, traits)
            if cleaned.setdefault(key, value) != value:
                raise Invalid("it is given twice, with different values. Keep one.")
    problems.raise_all()
    return cleaned


def normalize_key(user_key: str) -> str:
    key = re.sub(r"\s", "", user_key)
    group = GROUP_KEY.fullmatch(key)
    return f"resources{group[2]}:{resource_class(group[3])}" if group and group[1] == "resources" else key


def _convert_size(key: str, value: str) -> str:
    """Return a size that has a unit as a plain number in the unit of `key`, and any other `value` as it is."""
    group = GROUP_KEY.fullmatch(key)
    unit = sizes.CLASS_UNITS.get(group[3]) if group and group[1] == "resources" else None
    unit = "MB" if key.startswith("hw:numa_mem.") else unit
    return str(sizes.parse_size(value, unit)) if unit and sizes.has_unit(value) else value


def _check(key: str, value: str, classes: Collection[str], traits: Collection[str]) -> None:
    stem, _, node = key.rpartition(".")
    if group := GROUP_KEY.fullmatch(key):
        if group[1] == "trait":
            check_symbol(group[3], traits, "trait")
            _choose(value, ("required", "forbidden"))
        else:
            check_symbol(group[3], classes, "resource class")
            _count(value, 0)
    elif key in _CHOICES:
        _choose(value, _CHOICES[key])
    elif key in _COUNTS or (stem == "hw:numa_mem" and _is_node(node)):
        _count(value, 1)
    elif key == MASK or (stem == "hw:numa_cpus" and _is_node(node)):
        cpus.parse(value)
    elif key == PAGES:
        if value not in ("small", "large", "any") and not page_kib(value):
            raise Invalid(f"{value!r} is not a page size. Use small, large, any, or a size such as 2MB or 2048.")
    elif reason := descriptive_keys.get_unsupported_reason(key):
        raise Invalid(reason)
    elif key in _NOVAS_ALONE:
        raise Invalid("Splice does not support this key of Nova's. Remove it.")
    elif key.startswith("accel:") and key[6:] in ACCEL_KEYS:
        raise Invalid(f"this key belongs in a profile. Put it there, and name that in {PROFILE}.")
    elif key != PROFILE and not (stem == DEVICES and _is_node(node)):
        name = key.rpartition(":")[2]
        known = [*_KEYS, *(f"{each}.{node if _is_node(node) else 0}" for each in _BY_NODE)]
        known += [f"{kind}:{name}" for kind in ("resources", "trait") if name.isupper()]
        hint = suggestion(key if ":" in key or key not in classes else f"resources:{key}", known, 1)
        raise Invalid(f"Splice does not know this key, and will not ignore it.{hint or ' Remove it.'}")


def page_kib(value: str) -> int:
    """0 unless it is a size."""
    try:
        return sizes.parse_size(value, "KB") if value[:1].isdigit() else 0
    except Invalid:
        return 0


def by_node(flavor: Flavor, stem: str) -> dict[int, str]:
    return {int(key[len(stem) + 1 :]): value for key, value in flavor.properties.items() if key.startswith(f"{stem}.")}


def cells(flavor: Flavor) -> tuple[GuestCell, ...]:
    """The guest's NUMA nodes. It has none unless it asks for them, for pinned CPUs or for a page size."""
    given, shared = flavor.properties, _shared_count(flavor)
    listed, memory = by_node(flavor, "hw:numa_cpus"), by_node(flavor, "hw:numa_mem")
    if shared == flavor.vcpus and not (NODES in given or PAGES in given or listed or memory):
        return ()
    count = int(given.get(NODES, 1))
    with _about(NODES):
        if listed or memory:
            if not listed.keys() == memory.keys() == set(range(count)):
                raise Invalid(f"with {count} nodes, give hw:numa_cpus.N and hw:numa_mem.N for each N below {count}.")
            layout = [(sorted(cpus.parse(listed[n])), int(memory[n])) for n in range(count)]
            if not all(each for each, _ in layout) or sorted(c for e, _ in layout for c in e) != [*range(flavor.vcpus)]:
                raise Invalid(f"hw:numa_cpus.N must give each node a CPU, and each of 0-{flavor.vcpus - 1} one node.")
            if (total := sum(size for _, size in layout)) != flavor.ram:
                raise Invalid(f"hw:numa_mem.N add up to {total} MB. Make that the flavor's {flavor.ram}.")
        elif flavor.vcpus % count or flavor.ram % count:
            raise Invalid(
                f"{flavor.vcpus} CPUs and {flavor.ram} MB cannot be split evenly in {count}. "
                "Give hw:numa_cpus.N and hw:numa_mem.N."
            )
        else:
            size = flavor.vcpus // count
            layout = [(list(range(n * size, (n + 1) * size)), flavor.ram // count) for n in range(count)]
    if (page := page_kib(given.get(PAGES, ""))) and any(size * 1024 % page for _, size in layout):
        raise Invalid(f"{PAGES}: each node's memory must be a whole number of pages of {page} KiB.")
    if MASK in given:
        pinned = _mask(flavor)
    else:  # each node's first CPUs are the shared ones, dealt out in turn
        dealt = sorted((place, n, cpu) for n, (each, _) in enumerate(layout) for place, cpu in enumerate(each))
        pinned = frozenset(cpu for *_, cpu in dealt[shared:])
    return tuple(GuestCell(tuple(each), tuple(c for c in each if c in pinned), size) for each, size in layout)


def topology(flavor: Flavor, nodes: tuple[GuestCell, ...]) -> tuple[int, int, int]:
    """Sockets, cores and threads. Left to itself, a guest gets a socket for each of its equal nodes, or each CPU."""
    sockets, cores, threads = (int(flavor.properties.get(key, 0)) for key in _TOPOLOGY)
    threads = threads or (flavor.vcpus // (sockets * cores) if sockets and cores else 1) or 1
    if not (sockets or cores):
        size = len(nodes[0].cpus) if nodes else 0
        even = size and all(node.cpus == tuple(range(n * size, (n + 1) * size)) for n, node in enumerate(nodes))
        cores = size // threads if even else 1
    cores = cores or flavor.vcpus // ((sockets or 1) * threads) or 1
    sockets = sockets or flavor.vcpus // (cores * threads)
    if sockets * cores * threads != flavor.vcpus:
        raise Invalid(f"{', '.join(_TOPOLOGY)}: these cannot multiply to the flavor's {flavor.vcpus} CPUs.")
    return sockets, cores, threads


def _shared_count(flavor: Flavor) -> int:
    """How many of the guest's CPUs are not pinned, by every key that has a say."""
    given, says = flavor.properties, {}
    if grouped := [key for key in given if re.fullmatch("resources.+:PCPU", key)]:
        raise Invalid(f"{grouped[0]}: pinned CPUs follow the guest's nodes. Use resources:PCPU and {NODES}.")
    shared, pinned = (int(given.get(f"resources:{name}", 0)) for name in ("VCPU", "PCPU"))
    if pinned and shared + pinned != flavor.vcpus:
        raise Invalid(f"resources:PCPU: with resources:VCPU it makes {shared + pinned}, not the {flavor.vcpus} CPUs.")
    if shared or pinned:
        says["resources:VCPU and resources:PCPU"] = flavor.vcpus - pinned
    if MASK in given:
        if given.get(POLICY, "mixed" if shared and pinned else None) != "mixed":
            raise Invalid(f"{MASK}: it needs {POLICY}=mixed, or both resources:VCPU and resources:PCPU.")
        says[MASK] = flavor.vcpus - len(_mask(flavor))
    if given.get(POLICY) == "mixed":
        if not any(0 < count < flavor.vcpus for count in says.values()):
            raise Invalid(f"{POLICY}: mixed needs {MASK}, or both resources:VCPU and resources:PCPU.")
    elif POLICY in given:
        says[POLICY] = flavor.vcpus if given[POLICY] == "shared" else 0
    if len(set(says.values())) > 1:
        counts = ", and ".join(f"{flavor.vcpus - count} by {key}" for key, count in says.items())
        raise Invalid(f"The number of pinned CPUs is {counts}. Make them agree, or remove one.")
    return next(iter(says.values()), flavor.vcpus)


def _mask(flavor: Flavor) -> frozenset[int]:
    text = flavor.properties[MASK]
    pinned = cpus.parse(f"0-{flavor.vcpus - 1},{text}" if text.startswith("^") else text)
    if not (pinned and pinned < set(range(flavor.vcpus))):
        raise Invalid(f"{MASK}: it must name some, but not all, of the CPUs 0-{flavor.vcpus - 1}.")
    return pinned


def _is_node(text: str) -> bool:
    return bool(re.fullmatch("0|[1-9][0-9]{0,2}", text))


def _count(value: str, least: int) -> None:
    if not re.fullmatch("[0-9]{1,9}", value) or int(value) < least:
        raise Invalid(f"the value is {value!r}. Use a whole number of {least} or more.")


def _choose(value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise Invalid(f"the value is {value!r}. Use one of: {', '.join(choices)}.")


@contextmanager
def _about(key: str) -> Iterator[None]:
    try:
        yield
    except (Invalid, ValueError) as error:
        raise Invalid(f"{key}: {str(error).rstrip('.')}{'' if str(error).endswith('?') else '.'}") from None
