"""A domain's CPUs and memory, and all other XML that is valid only for a particular size."""

import copy
from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement

from splice import cpus
from splice.agent.libvirt import numa
from splice.agent.libvirt.elements import ensure_child, get_kib, is_x86_64, remove_all, set_kib
from splice.hosting import Layout

# What a flavor decides, and the flavor's properties that do so.
_FLAVOR_PATHS = frozendict({
    "vcpus": "its vCPU count",
    "cpu/topology": "hw:cpu_sockets, hw:cpu_cores and hw:cpu_threads",
    "cputune/vcpupin": "hw:cpu_policy",
    "cputune/emulatorpin": "hw:cpu_policy",
    "cputune/iothreadpin": "hw:cpu_policy",
    "numatune": "hw:numa_nodes",
    "memoryBacking/hugepages": "hw:mem_page_size",
})  # fmt: skip
_VCPU_SET_PATHS = tuple(f"cputune/{tag}" for tag in ("vcpusched", "cachetune", "memorytune", "energytune"))
_LIMIT_PATHS = ("memtune/hard_limit", "memtune/swap_hard_limit")
_RAM_DEVICE_MODELS = ("dimm", "virtio-mem")
_RESTORED_PATHS = (
    *_FLAVOR_PATHS, *_VCPU_SET_PATHS, *_LIMIT_PATHS, "memtune/min_guarantee", "memory", "currentMemory", "maxMemory",
    "vcpu", "cpu/numa", "cpu/maxphysaddr", "memoryBacking/source", "memoryBacking/allocation",
    *(f"devices/memory[@model='{model}']" for model in _RAM_DEVICE_MODELS),
)  # fmt: skip
_MAX_VCPUS_WITHOUT_X2APIC = 255
_UNLIMITED_KIB = 2**53 - 1


def get_size(domain: Element) -> tuple[int, int]:
    """Return the online vCPU count and the RAM in MB. libvirt's <memory> also counts persistent memory devices."""
    vcpu = domain.find("vcpu")
    vcpu_count = int(1 if vcpu is None else vcpu.get("current") or vcpu.text or 1)
    return vcpu_count, max(get_kib(domain.find("memory")) - _get_persistent_kib(domain), 0) // 1024


def apply_size(domain: Element, layout: Layout, is_user_xml: bool) -> list[str]:
    """Give `domain` the CPUs and memory of `layout`, and return a sentence for each setting that this overrides.

    The settings that every flavor decides count only if `is_user_xml`, because otherwise Splice wrote them.
    """
    original = copy.deepcopy(domain)
    for path in _FLAVOR_PATHS:
        remove_all(domain, path)
    overrides = [*_set_vcpus(domain, layout), *_set_memory(domain, layout), *numa.rewrite_cells(domain, layout)]
    _set_pins(domain, layout)
    overrides += _set_backing(domain, layout, had_huge_pages=original.find("memoryBacking/hugepages") is not None)
    return [*_list_replaced_settings(original, domain), *overrides] if is_user_xml else overrides


def restore_size(domain: Element, original: Element) -> None:
    """Give `domain` back the CPUs and memory of `original`."""
    cells = numa.list_cells(domain)
    for path in _RESTORED_PATHS:
        remove_all(domain, path)

    def copy_elements(path: str) -> None:
        parent = path.rpartition("/")[0]
        for element in original.iterfind(path):
            (ensure_child(domain, parent) if parent else domain).append(copy.deepcopy(element))

    copy_elements("cpu/numa")
    numa.renumber_references(domain, cells)  # before the memory devices return, whose numbers are the original ones
    for path in _RESTORED_PATHS:
        if path != "cpu/numa":
            copy_elements(path)


def _set_vcpus(domain: Element, layout: Layout) -> Iterator[str]:
    old_vcpus, new_vcpus = frozenset(range(int(domain.findtext("vcpu") or 0))), frozenset(range(layout.vcpus))
    remove_all(domain, "vcpu")
    SubElement(domain, "vcpu", {} if layout.pins else {"cpuset": layout.cpuset}).text = str(layout.vcpus)
    topology = dict(zip(("sockets", "cores", "threads"), map(str, layout.topology), strict=True))
    SubElement(ensure_child(domain, "cpu"), "topology", topology)
    for path in _VCPU_SET_PATHS:
        for tuning in domain.findall(path):
            for element in (tuning, *tuning.iterfind("monitor")):
                vcpus = cpus.parse(element.get("vcpus", ""))
                element.set("vcpus", cpus.spell(new_vcpus if vcpus == old_vcpus else vcpus & new_vcpus))
                if not element.get("vcpus"):
                    yield f"<{element.tag} vcpus='{cpus.spell(vcpus)}'>: removed, because the flavor has no such vCPU"
            remove_all(tuning, "monitor[@vcpus='']")
        remove_all(domain, f"{path}[@vcpus='']")
    yield from _extend_schedulers(domain, old_vcpus, new_vcpus)
    if layout.vcpus > _MAX_VCPUS_WITHOUT_X2APIC and is_x86_64(domain):
        yield from _enable_x2apic(domain)


def _extend_schedulers(domain: Element, old_vcpus: frozenset[int], new_vcpus: frozenset[int]) -> Iterator[str]:
    """libvirt writes one <vcpusched> for each vCPU. A policy that all of them share also applies to added vCPUs."""
    schedulers = domain.findall("cputune/vcpusched")
    covered = frozenset[int]().union(*(cpus.parse(element.get("vcpus", "")) for element in schedulers))
    if not schedulers or covered == new_vcpus or not new_vcpus > old_vcpus:
        return
    if covered == old_vcpus and len({(each.get("scheduler"), each.get("priority")) for each in schedulers}) == 1:
        attributes = schedulers[0].attrib | {"vcpus": cpus.spell(new_vcpus - covered)}
        SubElement(ensure_child(domain, "cputune"), "vcpusched", attributes)
    elif old_vcpus:
        yield f"<vcpusched>: the added vCPUs {cpus.spell(new_vcpus - old_vcpus)} have the default scheduler"


def _enable_x2apic(domain: Element) -> Iterator[str]:
    """libvirt requires interrupt remapping with EIM, and VFIO behind an emulated IOMMU requires its caching mode."""
    ensure_child(ensure_child(domain, "features"), "ioapic").set("driver", "qemu")
    iommu = ensure_child(ensure_child(domain, "devices"), "iommu")
    if iommu.attrib.setdefault("model", "intel") == "intel" and iommu.find("driver[@eim='on']") is None:
        ensure_child(iommu, "driver").attrib |= {"intremap": "on", "eim": "on", "caching_mode": "on"}
        yield f"<iommu>: interrupt remapping is enabled, which more than {_MAX_VCPUS_WITHOUT_X2APIC} vCPUs require"


def _set_memory(domain: Element, layout: Layout) -> Iterator[str]:
    old_kib = get_kib(domain.find("memory")) or sum(get_kib(cell, "memory") for cell in numa.list_cells(domain))
    new_kib = layout.memory_mb * 1024 + _get_persistent_kib(domain)
    for model in _RAM_DEVICE_MODELS:
        if domain.find(path := f"devices/memory[@model='{model}']") is not None:
            remove_all(domain, path)
            yield f"<memory model='{model}'>: removed, because the flavor's ram is all of the guest's RAM"
    remove_all(domain, "currentMemory")
    set_kib(ensure_child(domain, "memory"), new_kib)
    if old_kib == new_kib:
        return
    remove_all(domain, "devices/memory/address[@type='dimm']")  # these base addresses follow the end of RAM
    remove_all(domain, "devices/memory/target/address")
    for path in ("maxMemory", *_LIMIT_PATHS):
        if (limit := domain.find(path)) is None or (limit_kib := get_kib(limit)) >= _UNLIMITED_KIB:
            continue
        if old_kib and (path != "maxMemory" or limit_kib <= new_kib):  # keep the margin above the guest's memory
            set_kib(limit, new_kib + limit_kib - old_kib if limit_kib >= old_kib else limit_kib * new_kib // old_kib)
            yield f"<{limit.tag}>: changed from {limit_kib // 1024} to {get_kib(limit) // 1024} MB, with the memory"
        elif limit_kib <= new_kib:
            remove_all(domain, path)
            yield f"<{limit.tag}>: removed, because {limit_kib // 1024} MB is not more than the flavor's ram"
    if get_kib(guarantee := domain.find("memtune/min_guarantee")) > new_kib and guarantee is not None:
        set_kib(guarantee, new_kib)


def _get_persistent_kib(domain: Element) -> int:
    devices = [device for device in domain.iterfind("devices/memory") if device.get("model") not in _RAM_DEVICE_MODELS]
    return sum(get_kib(device.find("target/size")) for device in devices)


def _set_pins(domain: Element, layout: Layout) -> None:
    if layout.memory_nodes:
        SubElement(SubElement(domain, "numatune"), "memory", mode="interleave", nodeset=cpus.spell(layout.memory_nodes))
    if not layout.cells:
        return
    tuning, binding = ensure_child(domain, "cputune"), SubElement(domain, "numatune")
    for vcpu, cpuset in enumerate(layout.pins):
        SubElement(tuning, "vcpupin", vcpu=str(vcpu), cpuset=cpuset)
    SubElement(tuning, "emulatorpin", cpuset=layout.cpuset)
    for thread_id in _list_iothread_ids(domain):  # or they would run on other guests' dedicated CPUs
        SubElement(tuning, "iothreadpin", iothread=str(thread_id), cpuset=layout.cpuset)
    SubElement(binding, "memory", mode="strict", nodeset=cpus.spell(cell.node for cell in layout.cells))
    for index, cell in enumerate(layout.cells):
        SubElement(binding, "memnode", cellid=str(index), mode="strict", nodeset=str(cell.node))


def _list_iothread_ids(domain: Element) -> list[int]:
    """libvirt completes <iothreadids> to the count of <iothreads> with the lowest unused ids."""
    thread_ids = {int(thread.get("id", 0)) for thread in domain.iterfind("iothreadids/iothread")}
    count = min(int(domain.findtext("iothreads") or 0), 4096)
    unused_ids = [thread_id for thread_id in range(1, count + 1) if thread_id not in thread_ids]
    return sorted([*thread_ids, *unused_ids[: max(count - len(thread_ids), 0)]])


def _set_backing(domain: Element, layout: Layout, had_huge_pages: bool) -> Iterator[str]:
    for index, cell in enumerate(layout.cells):
        if cell.page_kib:
            pages = ensure_child(ensure_child(domain, "memoryBacking"), "hugepages")
            SubElement(pages, "page", size=str(cell.page_kib), unit="KiB", nodeset=str(index))
    if domain.find("memoryBacking/hugepages") is not None:
        for tag, attribute, value in (("source", "type", "anonymous"), ("allocation", "mode", "ondemand")):
            if domain.find(path := f"memoryBacking/{tag}[@{attribute}='{value}']") is not None:
                remove_all(domain, path)
                yield f"<{tag} {attribute}='{value}'>: removed, because libvirt refuses it with huge pages"
    elif had_huge_pages and domain.find("memoryBacking/source") is None:
        shared_paths = ("memoryBacking/access[@mode='shared']", "cpu/numa/cell[@memAccess='shared']")
        if any(domain.find(path) is not None for path in shared_paths):  # or shared memory would be a file on disk
            SubElement(ensure_child(domain, "memoryBacking"), "source", type="memfd")


def _list_replaced_settings(original: Element, domain: Element) -> Iterator[str]:
    def list_attributes(root: Element, path: str) -> list[dict[str, str]]:
        elements = (element for match in root.iterfind(path) for element in match.iter())
        return [{k: v for k, v in e.attrib.items() if not (k in ("dies", "clusters") and v == "1")} for e in elements]

    (old_vcpus, old_mb), (vcpus, memory_mb) = get_size(original), get_size(domain)
    if (vcpu := original.find("vcpu")) is not None:
        if old_vcpus != vcpus or int(vcpu.text or 1) != vcpus:
            yield f"<vcpu>: {vcpu.text} is replaced by the flavor's {vcpus}"
        if vcpu.get("cpuset") or vcpu.get("placement") == "auto":
            yield "<vcpu>: its cpuset and placement are replaced. The flavor decides them, with hw:cpu_policy"
    if old_mb and old_mb != memory_mb:
        yield f"<memory>: {old_mb} MB is replaced by the flavor's {memory_mb} MB"
    if 0 < get_kib(original.find("currentMemory")) < get_kib(original.find("memory")):
        yield "<currentMemory>: removed. The guest starts with all of its memory"
    old_cell_count, cell_count = (len(root.findall("cpu/numa/cell[@cpus]")) for root in (original, domain))
    if old_cell_count and old_cell_count != max(cell_count, 1):
        yield f"<numa>: its {old_cell_count} cells are replaced. The flavor decides them, with hw:numa_nodes"
    for path, properties in _FLAVOR_PATHS.items():
        old, new = list_attributes(original, path), list_attributes(domain, path)
        if old and old != new:
            action = "replaced" if new else "removed"
            yield f"<{path.rpartition('/')[2]}>: {action}. The flavor decides it, with {properties}"
