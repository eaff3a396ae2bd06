"""A domain's guest NUMA cells, and the XML that refers to them by number."""

import copy
import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement

from splice import cpus
from splice.agent.libvirt.elements import ensure_child, get_kib, remove_all
from splice.hosting import Layout

_NODE_REFERENCES = ("devices/memory/target/node", "devices/controller/target/node")


def list_cells(domain: Element) -> list[Element]:
    """Return the cells in the order of their ids."""
    cells = domain.findall("cpu/numa/cell")
    return sorted(cells, key=lambda cell: int(cell.get("id", cells.index(cell))))


def rewrite_cells(domain: Element, layout: Layout) -> Iterator[str]:
    """Give `domain` the cells of `layout`, followed by its own cells without CPUs. Yield what had to be dropped."""
    old_cells, interconnects = list_cells(domain), domain.find("cpu/numa/interconnects")
    cpu_cells = [cell for cell in old_cells if cell.get("cpus")]
    empty_cells = [cell for cell in old_cells if not cell.get("cpus")]
    sizes = [(cell.cpus, cell.memory_mb) for cell in layout.cells]
    if not sizes and _needs_cell(domain, old_cells):
        sizes = [(tuple(range(layout.vcpus)), layout.memory_mb)]
    remove_all(domain, "cpu/numa")
    if not sizes:
        return
    numa = SubElement(ensure_child(domain, "cpu"), "numa")
    is_same_shape = len(cpu_cells) == len(sizes) and old_cells == cpu_cells + empty_cells
    for index, (vcpus, memory_mb) in enumerate(sizes):
        cell = cpu_cells[index] if is_same_shape else Element("cell", _merge_attributes(cpu_cells))
        cell.attrib |= {"id": str(index), "cpus": cpus.spell(vcpus), "memory": str(memory_mb), "unit": "MiB"}
        numa.append(cell)
    for index, old_cell in enumerate(empty_cells, len(sizes)):
        if memory_kib := get_kib(old_cell, "memory"):
            yield f"<cell> without CPUs: its {memory_kib // 1024} MB are not in the flavor, and were removed"
        cell = copy.deepcopy(old_cell) if is_same_shape else Element("cell")
        cell.attrib |= {"id": str(index), "memory": "0", "unit": "KiB"}
        numa.append(cell)
    if is_same_shape:
        numa.extend([] if interconnects is None else [interconnects])
        return
    if interconnects is not None or any(len(cell) for cell in old_cells):
        yield "<distances>, <cache> and <interconnects> of <numa>: removed, because the flavor has other NUMA nodes"
    renumber_references(domain, old_cells)


def renumber_references(domain: Element, old_cells: list[Element]) -> None:
    """Make each reference to one of `old_cells` name the corresponding cell that `domain` has now."""
    new_cells, new_ids = list_cells(domain), dict[int, int]()
    for has_cpus in (True, False):
        sources = [index for index, cell in enumerate(old_cells) if bool(cell.get("cpus")) == has_cpus]
        targets = [index for index, cell in enumerate(new_cells) if bool(cell.get("cpus")) == has_cpus] or [0]
        new_ids |= {source: targets[min(rank, len(targets) - 1)] for rank, source in enumerate(sources)}

    def get_new_id(old_id: str | int) -> int:
        return new_ids.get(int(old_id), int(old_id))

    for path in _NODE_REFERENCES:
        for node in domain.iterfind(path):
            node.text = str(get_new_id(node.text or 0))
    for acpi in domain.iterfind("devices/hostdev/acpi[@nodeset]"):
        acpi.set("nodeset", cpus.spell(map(get_new_id, cpus.parse(acpi.get("nodeset", "")))))
    for argument in domain.iterfind("{*}commandline/{*}arg"):  # the only way to write initiators for older libvirt
        if "acpi-generic-initiator" in (value := argument.get("value", "")):
            pattern = r'(\bnode(?:=|"\s*:\s*))(\d+)'
            argument.set("value", re.sub(pattern, lambda match: f"{match[1]}{get_new_id(match[2])}", value))


def _needs_cell(domain: Element, cells: list[Element]) -> bool:
    """Whether a guest whose flavor has no NUMA nodes has XML that is valid only with one."""
    if any(domain.find(path) is not None for path in ("maxMemory", *_NODE_REFERENCES)):
        return True
    return bool(_merge_attributes(cells)) or not all(cell.get("cpus") for cell in cells)


def _merge_attributes(cells: list[Element]) -> dict[str, str]:
    """Return the attributes for cells that replace `cells`. virtiofs and vhost-user need all memory to be shared."""
    return {
        name: preferred if preferred in values else min(values)
        for name, preferred in (("memAccess", "shared"), ("discard", "yes"))
        if (values := {cell.attrib[name] for cell in cells if name in cell.attrib})
    }
