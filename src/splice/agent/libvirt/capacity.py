"""The CPUs and memory that a host has for guests."""

import re

from splice import cpus
from splice.agent.config import Guests
from splice.agent.machine import Fault, Machine, number, text
from splice.hosting import NodeReport

_NODES, _CPUS = "/sys/devices/system/node", "/sys/devices/system/cpu"


def nodes(machine: Machine, settings: Guests) -> tuple[NodeReport, ...]:
    numbers = sorted(int(name[4:]) for name in machine.names(_NODES) if re.fullmatch(r"node\d+", name))
    present = {n: each for n in numbers if (each := cpus.parse(text(machine, f"{_NODES}/node{n}/cpulist")))}
    if not present:
        raise Fault(f"{_NODES} shows no node with CPUs. Guests need a kernel with CONFIG_NUMA.")
    online, dedicated = frozenset[int]().union(*present.values()), cpus.parse(settings.dedicated_cpus)
    shared = online - dedicated if settings.shared_cpus is None else cpus.parse(settings.shared_cpus)
    if absent := (shared | dedicated) - online:
        raise Fault(f"[libvirt] names the CPUs {cpus.spell(absent)}, and this host has {cpus.spell(online)}.")
    found = []
    for n, own in present.items():
        folder = f"{_NODES}/node{n}"
        sizes = [int(name[10:-2]) for name in machine.names(f"{folder}/hugepages")]
        huge = {
            s: s * (number(machine, f"{folder}/hugepages/hugepages-{s}kB/nr_hugepages") or 0) // 1024 for s in sizes
        }
        total = re.search(r"MemTotal:\s*(\d+)", text(machine, f"{folder}/meminfo"))
        small = (
            (int(total[1]) // 1024 if total else 0) - sum(huge.values()) - settings.reserved_memory_mb // len(present)
        )
        cores = _group_by_core(machine, own & dedicated)
        by_core = [cpu for core in cores for cpu in core]
        socket = number(machine, f"{_CPUS}/cpu{min(own)}/topology/physical_package_id") or 0
        huge = {size: mb for size, mb in huge.items() if mb}
        found.append(NodeReport(n, socket, tuple(sorted(own & shared)), tuple(by_core), max(small, 0), huge, cores))
    return tuple(found)


def read_default_page_kib(machine: Machine) -> int:
    """Return the huge page size that a domain gets if it names none."""
    match = re.search(r"Hugepagesize:\s*(\d+)", text(machine, "/proc/meminfo"))
    return int(match[1]) if match else 2048


def _group_by_core(machine: Machine, selected_cpus: frozenset[int]) -> tuple[tuple[int, ...], ...]:
    """`core_id` is no key for a core: it repeats across the dies and packages of one node."""
    cores = {
        cpus.parse(text(machine, f"{_CPUS}/cpu{cpu}/topology/thread_siblings_list")) | {cpu} for cpu in selected_cpus
    }
    return tuple(sorted(tuple(sorted(core & selected_cpus)) for core in cores))
