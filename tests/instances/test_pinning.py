"""The threads of a guest core are pinned to the threads of one host core."""

import pytest

from splice.hosting import NodeReport
from splice.instances.pinning import pin_vcpus

SMT2 = ((0, 8), (1, 9), (2, 10), (3, 11))  # as Linux numbers them on x86


def build_node(cores, reports_cores=True):
    dedicated = tuple(cpu for core in cores for cpu in core)
    return NodeReport(0, 0, (), dedicated, 1024, {}, cores=cores if reports_cores else ())


@pytest.mark.parametrize(
    ("cores", "used_cpus", "vcpus", "threads_per_core", "expected"),
    [
        pytest.param(SMT2, {0}, range(4), 2, [1, 9, 2, 10], id="skips a partly used core"),
        pytest.param(SMT2, {0, 1, 2}, range(4), 2, None, id="enough threads but too few whole cores"),
        pytest.param(SMT2, {1}, range(1), 1, [9], id="a single CPU fills a partly used core"),
        pytest.param(SMT2, {0}, range(3), 1, [1, 9, 8], id="one thread per core prefers whole cores"),
        pytest.param(SMT2, {0, 1, 2}, range(5), 1, [3, 11, 9, 10, 8], id="one thread per core takes any CPU"),
        pytest.param(SMT2, (), range(1, 4), 2, [1, 0, 8], id="a mixed guest's half core does not shift the others"),
        pytest.param(((0,), (1,), (2,)), {0}, range(2), 2, [1, 2], id="a host without SMT"),
        pytest.param(((0, 1, 2, 3), (4, 5, 6, 7)), {0}, range(4), 2, [1, 2, 4, 5], id="a host with four threads"),
        pytest.param(SMT2, {0}, range(4), 4, [1, 9, 2, 10], id="a guest core that is wider than the host's"),
    ],
)
def test_guest_cores_are_host_cores(cores, used_cpus, vcpus, threads_per_core, expected):
    pins = pin_vcpus(build_node(cores), used_cpus, vcpus, threads_per_core)
    assert (pins and [pins[vcpu] for vcpu in vcpus]) == expected


def test_adjacent_cpus_are_siblings_if_the_agent_reports_no_cores():
    assert pin_vcpus(build_node(SMT2, reports_cores=False), {0}, range(2), 2) == {0: 1, 1: 9}
