"""A simulated kernel as the files that Linux shows. Each folder is made when it is looked at."""

import errno
import hashlib
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from splice.sim.kernel import Function, Guest, Kernel, Mdev, refuse
from splice.sim.spec import KINDS
from splice.sim.vgpu import Gpu

_CPUINFO = """processor\t: 0
vendor_id\t: GenuineIntel
flags\t\t: fpu mmx sse sse2 ht pdpe1gb lm pni pclmulqdq vmx ssse3 fma pcid sse4_1 sse4_2 aes avx f16c abm avx2 \
avx512f avx512dq avx512ifma avx512cd sha_ni avx512bw avx512vl avx512vbmi avx512_vbmi2 gfni vaes vpclmulqdq avx512_vnni \
bmi1 bmi2 avx512_bitalg avx512_vpopcntdq amx_bf16 amx_tile amx_int8
address sizes\t: 46 bits physical, 57 bits virtual
"""


class Link(NamedTuple):
    target: str
    contents: Node = ""


class Knob(NamedTuple):
    write: Callable[[str], object]
    value: str = ""


type Folder = dict[str, Node]
type Node = str | bytes | Link | Knob | Folder | Callable[[], Node]


def root(kernel: Kernel) -> Folder:
    pci: Folder = {
        "devices": lambda: {address: _link(kernel, function) for address, function in kernel.functions.items()},
        "drivers": lambda: {
            name: {"unbind": Knob(partial(kernel.unbind, name))}
            for name in {"nvme", *(function.driver for function in kernel.functions.values() if function.driver)}
        },
        "drivers_probe": Knob(lambda address: kernel.probe(kernel.functions[address])),
    }
    classes: Folder = {
        "mdev_bus": lambda: {name: {"mdev_supported_types": partial(_types, kernel, name)} for name in kernel.parents},
        "block": lambda: {
            name: Link(f"{_place(function)}/nvme/{name}", _build_disk(function, nsid))
            for name, (function, nsid) in disks(kernel).items()
        },
        "net": lambda: {
            name: Link(
                f"{_place(function)}/net/{name}",
                {"device": Link(function.address), "ifindex": str(function.instance + 1)},
            )
            for name, function in interfaces(kernel).items()
        },
    }
    return {
        "sys": {
            "bus": {"pci": pci, "mdev": {"devices": partial(_mdevs, kernel)}},
            "class": classes,
            "devices": {"system": cache(partial(_processors, kernel))},
            "module": lambda: {
                name: {"drivers": {"pci:vfio-pci" if name == "vfio_pci" else f"pci:{name}": ""}}
                for name in kernel.modules
            },
        },
        "srv": lambda: {name[5:]: text for name, text in kernel.files.items() if name.startswith("/srv/")},
        "dev": lambda: dict.fromkeys(disks(kernel), ""),
        "etc": {
            "machine-id": lambda: kernel.machine_id,
            "libvirt": lambda: {
                "qemu": {f"{name}.xml": _domain(name, guest) for name, guest in kernel.guests.items() if guest.defined}
            },
            "mdevctl.d": partial(_definitions, kernel),
            "nova": lambda: {name[10:]: text for name, text in kernel.files.items() if name.startswith("/etc/nova/")},
        },
        "proc": {
            "cpuinfo": _CPUINFO,
            "self": {"mountinfo": partial(_mounts, kernel)},
            "sys": {"kernel": lambda: {"hostname": kernel.hostname, "random": {"boot_id": kernel.boot_id}}},
        },
    }


def disks(kernel: Kernel) -> dict[str, tuple[Function, int]]:
    """By name. The number in it is deliberately not the controller's."""
    return {
        f"nvme{function.instance + 1}n{nsid}": (function, nsid)
        for function in kernel.functions.values()
        if function.drive and function.driver == "nvme"
        for nsid in function.drive.namespaces(function.index)
    }


def interfaces(kernel: Kernel) -> dict[str, Function]:
    return {f"eth{f.instance}": f for f in kernel.functions.values() if f.driver == KINDS["nic"][1]}


def _build_disk(function: Function, nsid: int) -> Folder:
    sector_count = function.drive.get_sector_count(nsid) if function.drive else 0
    return {"size": str(sector_count), "dev": _numbers(function, nsid)}


def _numbers(function: Function, nsid: int) -> str:
    return f"259:{function.instance * 512 + nsid}"


def _processors(kernel: Kernel) -> Folder:
    nodes: Folder = {}
    threads: Folder = {}
    for number, node in enumerate(kernel.nodes):
        own, socket = range(len(threads), len(threads) + node.cpus), number if node.socket is None else node.socket
        for cpu in own:
            siblings = ",".join(str(other) for other in (cpu & ~1, cpu | 1) if other in own)
            topology: Folder = {"core_id": str(cpu // 2), "physical_package_id": str(socket)}
            threads[f"cpu{cpu}"] = {"topology": topology | {"thread_siblings_list": siblings}}
        nodes[f"node{number}"] = {
            "cpulist": f"{own[0]}-{own[-1]}",
            "meminfo": f"Node {number} MemTotal:       {node.memory_mb * 1024} kB",
            "hugepages": {f"hugepages-{size}kB": {"nr_hugepages": str(n)} for size, n in node.huge_pages.items()},
        }
    return {"node": nodes, "cpu": threads}


def _mounts(kernel: Kernel) -> bytes:
    return b"\n".join(
        f"30 1 {_numbers(function, nsid)} / {function.drive.mounted_on} rw - ext4 /dev/{name} rw".encode()
        for name, (function, nsid) in disks(kernel).items()
        if function.drive and function.drive.mounted_on and not function.parent
    )


def _place(function: Function) -> str:
    return "/".join(("../../../devices/pci0000:00", *function.card.bridges, function.address))


def _link(kernel: Kernel, function: Function) -> Link:
    return Link(_place(function), partial(folder, kernel, function))


def folder(kernel: Kernel, function: Function) -> Folder:
    card, (vendor, product) = function.card, function.card.id.split(":")
    files: Folder = {
        "vendor": f"0x{vendor}",
        "device": f"0x{product}",
        "class": f"0x{KINDS[card.kind][0]}",
        "numa_node": str(card.numa_node),
        "resource": partial(_format_resources, function),
        "modalias": f"pci:{function.address}",
        "config": partial(_config, function),
        "driver_override": Knob(partial(setattr, function, "override"), function.override or "(null)"),
    }
    if card.iommu:
        files["iommu_group"] = Link(f"../../kernel/iommu_groups/{function.group}")
    if function.driver:
        files["driver"] = Link(f"../../bus/pci/drivers/{function.driver}")
    if function.on_vfio:
        files["vfio-dev"] = {f"vfio{function.instance}": {}}
    if function.has_reset:
        files["reset"] = Knob(lambda _: kernel.reset(function))
        files["reset_method"] = Knob(partial(kernel.set_reset_methods, function), " ".join(function.reset_methods))
    if card.boot_display and not function.parent:
        files["boot_vga"] = "1"
    if function.parent:
        files["physfn"] = Link(f"../{function.parent.address}")
    elif card.max_vfs:
        files |= {f"virtfn{index}": Link(f"../{vf.address}") for index, vf in enumerate(function.vfs)}
        files["sriov_totalvfs"] = str(card.max_vfs)
        files |= {"sriov_offset": "128", "sriov_stride": "2", "sriov_vf_device": product}
        files["sriov_numvfs"] = Knob(lambda count: kernel.set_vfs(function, int(count)), str(len(function.vfs)))
        files["sriov_drivers_autoprobe"] = Knob(
            lambda value: setattr(function, "autoprobe", value == "1"), str(int(function.autoprobe))
        )
    if function.driver == "nvme":
        controller: Folder = {"serial": function.serial, "state": "dead" if function.dead else "live"}
        controller |= {name: {"nsid": str(nsid)} for name, (owner, nsid) in disks(kernel).items() if owner is function}
        files["nvme"] = {f"nvme{function.instance}": controller}
    if function.driver == KINDS["qat"][1] and not function.parent:
        files["qat"] = {name: Knob(partial(kernel.set_qat, function, name), v) for name, v in function.qat.items()}
    if function.driver == KINDS["nic"][1]:
        files["net"] = {f"eth{function.instance}": {}}
    if card.vpd_serial and not function.parent:
        fields = b"PN\4SIM SN%c%s  " % (len(card.vpd_serial) + 2, card.vpd_serial.encode())
        files["vpd"] = b"\x82\4\0Card\x90%c\0%s\x78" % (len(fields), fields)
    if (region := function.region) and function.driver == KINDS["dfl"][1]:
        inner: Folder = {"dfl-fme-region.7": {"fpga_region": {"region9": {"compat_id": region.interface}}}}
        inner["dfl_dev.0"] = _build_memory_controller(kernel, function)
        parts: Folder = {f"dfl-fme.{function.instance}": inner}
        parts |= {} if region.port_released else {f"dfl-port.{function.instance}": {"afu_id": region.function_id}}
        files["fpga_region"] = {"region3": parts}
    if region and function.driver == KINDS["alveo"][1]:
        files |= {"mgmt_pf": "", "ready": "1", "interface_uuids": region.interface}
        files["rom.m.0"] = {"VBNV": "xilinx_simulated"}
        files["xmc.m.0"] = {"serial_num": card.vpd_serial or function.serial}
        files["icap.m.0"] = {"data_retention": str(int(region.retains_memory))}
    if card.vendor_vfio and function.parent and (gpu := function.parent.gpu):
        files["nvidia"] = partial(_vendor_vfio, kernel, gpu, function)
    return files


def _build_memory_controller(kernel: Kernel, function: Function) -> Folder:
    """An Intel FPGA's EMIF feature, whose attributes exist once its driver is loaded."""
    files: Folder = {"feature_id": "0x9"}
    if "dfl-emif" in kernel.modules:
        files |= {"driver": Link("dfl-emif"), "inf0_init_done": "1"}
        if function.region and function.region.can_clear_memory:
            files["inf0_clear"] = Knob(lambda _: kernel.clear_fpga_memory(function))
    return files


def _vendor_vfio(kernel: Kernel, gpu: Gpu, vf: Function) -> Folder:
    def listing() -> str:
        lines = [f"{kind.id:<6}: {kind.name}" for kind in gpu.types if gpu.available(vf.address, kind)]
        return "\n".join(["ID    : vGPU Name", *lines])

    current = gpu.vgpus[vf.address].type.id if vf.address in gpu.vgpus else 0
    knob = Knob(lambda number: kernel.set_vgpu_type(gpu, vf, int(number)), str(current))
    return {"creatable_vgpu_types": listing, "current_vgpu_type": knob, **_vgpu(gpu, vf.address)}


def _vgpu(gpu: Gpu | None, name: str) -> Folder:
    def move(place: str) -> None:
        if not (gpu and gpu.move(name, int(place))):
            raise refuse(errno.EINVAL)

    if not gpu or name not in gpu.vgpus or not (gpu.mig or gpu.mixed):
        return {}
    return {"gpu_instance_id" if gpu.mig else "placement_id": Knob(move, str(gpu.vgpus[name].place))}


def _definitions(kernel: Kernel) -> Folder:
    paths = [name.split("/")[3:] for name in kernel.files if name.startswith("/etc/mdevctl.d/")]
    return {parent: {uuid: "" for other, uuid in paths if other == parent} for parent, _ in paths}


def _format_resources(function: Function) -> str:
    """The start, end and flags of six BARs. All are 64-bit and prefetchable; a GPU has the sizes of an H100."""
    is_gpu = function.card.kind == "gpu" and not function.parent
    sizes = (2**24, 0, 2**37, 0, 2**25, 0) if is_gpu else (2**20, 0, 0, 0, 0, 0)
    rows = [(n << 40, (n << 40) + size - 1, 0x14220C) if size else (0, 0, 0) for n, size in enumerate(sizes, 1)]
    return "\n".join(" ".join(f"{value:#018x}" for value in row) for row in rows)


def _config(function: Function) -> bytes:
    """The vendor id, and the Device Serial Number capability."""
    if function.dead:
        return b"\xff" * 4096
    if function.parent:  # SR-IOV specifies that a VF's ids read as all ones
        return b"\xff" * 4 + bytes(4092)
    header = bytes.fromhex(function.card.id[:4])[::-1].ljust(256, b"\0")
    return header + b"\3\0\1\0" + hashlib.sha256(function.serial.encode()).digest()[:8]


def _types(kernel: Kernel, parent: str) -> Folder:
    def files(kind: str, label: str) -> Folder:
        return {
            "name": label,
            "device_api": "vfio-pci",
            "available_instances": lambda: str(kernel.available(parent, kind)),
            "create": Knob(partial(kernel.create_mdev, parent, kind)),
            "devices": {name: "" for name, mdev in kernel.mdevs.items() if (mdev.parent, mdev.type) == (parent, kind)},
        }

    return {kind: partial(files, kind, label) for kind, label in kernel.mdev_types(parent).items()}


def _mdevs(kernel: Kernel) -> Folder:
    def files(name: str, mdev: Mdev) -> Folder:
        remove, own = Knob(lambda _: kernel.remove_mdev(name)), _vgpu(kernel.gpu_of(mdev.parent), name)
        return {"iommu_group": Link(str(mdev.group)), "remove": remove, "nvidia": own}

    return {
        name: Link(f"../../../devices/{m.parent}/{name}", partial(files, name, m)) for name, m in kernel.mdevs.items()
    }


def _domain(name: str, guest: Guest) -> str:
    domain = Element("domain")
    SubElement(domain, "name").text = name
    devices = SubElement(domain, "devices")
    for part in guest.parts:
        fields = zip(("domain", "bus", "slot", "function"), part.replace(".", ":").split(":"), strict=False)
        address = {key: f"0x{value}" for key, value in fields} if ":" in part else {"uuid": part}
        SubElement(SubElement(SubElement(devices, "hostdev"), "source"), "address", address)
    return tostring(domain, "unicode")
