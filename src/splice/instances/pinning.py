"""Assigns dedicated host CPUs to vCPUs, so that the threads of a guest core are threads of one host core. Pure."""

from collections.abc import Collection, Sequence
from itertools import batched, groupby

from splice.hosting import NodeReport


def pin_vcpus(
    node: NodeReport, used_cpus: Collection[int], vcpus: Sequence[int], threads_per_core: int
) -> dict[int, int] | None:
    """Return the host CPU of each of `vcpus`, or None if `node` has too few free cores outside `used_cpus`.

    A guest with one thread per core gets whole host cores where there are any, and otherwise any free threads.
    """
    # An older agent does not report cores, but lists the threads of a core next to each other.
    cores = node.cores or tuple(batched(node.dedicated, threads_per_core, strict=False))
    host_thread_count = max(map(len, cores), default=1)
    free_threads = [[cpu for cpu in core if cpu not in used_cpus] for core in cores]
    has_siblings = threads_per_core > 1
    guest_cores = groupby(sorted(vcpus), lambda vcpu: vcpu // threads_per_core if has_siblings else 0)
    groups = [group for _, core in guest_cores for group in batched(core, host_thread_count, strict=False)]
    pending = sorted(groups, key=len, reverse=True)
    pins: dict[int, int] = {}
    while pending:
        group = pending.pop(0)
        # Best fit: a partly used core is filled before a whole one is split.
        if core := min((core for core in free_threads if len(core) >= len(group)), key=len, default=None):
            pins |= {vcpu: core.pop(0) for vcpu in group}
        elif has_siblings or len(group) == 1:
            return None
        else:
            pending += [(vcpu,) for vcpu in group]
    return pins
