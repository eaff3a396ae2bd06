"""What the domains that are not instances take of a host's CPUs and memory."""

from xml.etree.ElementTree import Element

from splice import cpus
from splice.agent.libvirt import domain, numa, sizing
from splice.agent.libvirt.elements import get_kib
from splice.agent.libvirt.hypervisor import Domain
from splice.hosting import Cell, UnmanagedDomain


def describe_domain(found: Domain, default_page_kib: int) -> UnmanagedDomain | None:
    """Return None for a stopped domain that only a person can start, unless it is marked as an instance."""
    root = domain.read(found.live or found.config or "")
    instance = domain.owner(root) if found.config is None else domain.owner(domain.read(found.config))
    if not (found.live or found.autostart or found.saved or instance):
        return None
    vcpu_count, memory_mb = sizing.get_size(root)
    memory, pinned_cpus = _list_memory(root, memory_mb, default_page_kib), set[int]()
    for cpuset in domain.list_vcpu_pins(root, vcpu_count):
        pinned_cpus |= cpuset
    devices = tuple(sorted(domain.attached(root).values()))
    return UnmanagedDomain(
        found.name, found.uuid, vcpu_count, memory, bool(found.live), tuple(sorted(pinned_cpus)), instance, devices
    )


def _list_memory(root: Element, memory_mb: int, default_page_kib: int) -> tuple[Cell, ...]:
    """Memory that may be on several host nodes is divided evenly between them."""
    sizes = [get_kib(cell, "memory") // 1024 for cell in numa.list_cells(root)] or [0]
    sizes[0] += max(memory_mb - sum(sizes), 0)  # memory devices, or all memory of a guest without cells
    shares = []
    for cell_id, size_mb in enumerate(sizes):
        bindings = [*root.iterfind(f"numatune/memnode[@cellid='{cell_id}']"), *root.iterfind("numatune/memory")]
        nodes = sorted(cpus.parse(bindings[0].get("nodeset", ""))) if bindings else []
        page_kib = _get_page_kib(root, cell_id, default_page_kib)
        shares += [Cell(node, (), -(-size_mb // max(len(nodes), 1)), page_kib) for node in nodes or [-1] if size_mb]
    return tuple(shares)


def _get_page_kib(root: Element, cell_id: int, default_page_kib: int) -> int:
    """Return 0 for small pages."""
    pages = root.findall("memoryBacking/hugepages/page")
    if not pages:
        return 0 if root.find("memoryBacking/hugepages") is None else default_page_kib
    matches = [page for page in pages if cell_id in cpus.parse(page.get("nodeset", ""))]
    matches += [page for page in pages if not page.get("nodeset")]
    return page_kib if matches and (page_kib := get_kib(matches[0], "size")) > 4 else 0
