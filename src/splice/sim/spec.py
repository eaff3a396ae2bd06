"""The hardware of a simulated host, as a preset or a file describes it."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from splice.agent.config import Guests, Selector, load, pci_address, pci_id
from splice.model.errors import Invalid, suggestion
from splice.protocol import Name
from splice.sim.boards import BOARDS

Count = Annotated[int, Meta(ge=0, le=256)]
Interface = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
Erase = Literal["crypto-sanitize", "block-sanitize", "overwrite-sanitize", "crypto-format", "format"]

# The PCI class, and the driver that the host gives such a card.
KINDS = {
    "gpu": ("030200", "nvidia"),
    "display": ("030000", "bochs-drm"),
    "audio": ("040300", "snd_hda_intel"),
    "nic": ("020000", "mlx5_core"),
    "nvme": ("010802", "nvme"),
    "qat": ("0b4000", "4xxx"),
    "dfl": ("120000", "dfl-pci"),
    "alveo": ("120000", "xclmgmt"),
    "alveo-user": ("120000", "xocl"),
    "other": ("120000", ""),
}


class Card(Struct, forbid_unknown_fields=True):
    """One physical function. Functions of one slot share an IOMMU group, as do cards with the same `group`."""

    address: str
    id: str
    kind: Literal["gpu", "display", "audio", "nic", "nvme", "qat", "dfl", "alveo", "alveo-user", "other"] = "other"
    numa_node: Annotated[int, Meta(ge=-1)] = 0
    bridges: tuple[str, ...] = ()
    nvlinks: tuple[str, ...] = ()  # where each ends: at the address of a GPU, or at "nvswitch"
    group: str | None = None
    iommu: bool = True
    serial: str | None = None
    reset: Literal["function", "pm", "bus", "none"] = "function"
    variant_driver: str | None = None  # of its VFs
    max_vfs: Count = 0
    boot_display: bool = False
    ip_address: str | None = None
    erase: tuple[Erase, ...] = ("crypto-sanitize", "format")
    erase_seconds: Annotated[float, Meta(ge=0)] = 0
    data: str = ""
    mounted_on: str | None = None
    mdev_pool: Count = 0
    mdev_types: dict[str, Annotated[int, Meta(gt=0)]] = {}  # how much of the pool each takes
    board: str | None = None  # with NVIDIA's vGPU driver: mdevs on the card, or with `max_vfs` on its VFs
    vendor_vfio: bool = False  # each VF is a vGPU itself
    interface: Interface = "0" * 31 + "1"  # of the region of a dfl or an alveo
    vpd_serial: Annotated[str, Meta(pattern=r"^[ -~]{1,64}\Z")] | None = None

    def __post_init__(self) -> None:
        self.address, self.id = pci_address(self.address.strip()), pci_id(self.id.strip())
        self.bridges = tuple(map(pci_address, self.bridges))
        self.nvlinks = tuple(end if end == "nvswitch" else pci_address(end) for end in self.nvlinks)
        if self.board not in (None, *BOARDS):
            raise ValueError(f"`board` {self.board!r} cannot be simulated. Use one of: {', '.join(BOARDS)}")
        if "*" in self.id:
            raise ValueError("A card's `id` cannot hold *")


class Parent(Struct, forbid_unknown_fields=True):
    """A parent of mediated devices that is not on the PCI bus."""

    name: Annotated[str, Meta(pattern=r"^\w{1,39}\Z")]
    mdev_pool: Count
    mdev_types: dict[str, Annotated[int, Meta(gt=0)]]


class Node(Struct, forbid_unknown_fields=True):
    """A NUMA node. CPUs are numbered through the nodes in turn, two threads to a core."""

    cpus: Annotated[int, Meta(ge=1, le=1024)]
    memory_mb: Annotated[int, Meta(ge=1)]
    huge_pages: dict[int, int] = {}  # how many, by size in KiB
    socket: int | None = None  # by default each has its own


class Bitstream(Struct, forbid_unknown_fields=True):
    """A made-up file that the simulator puts into the server's store."""

    id: Name
    function: str
    interface: Interface
    format: Literal["gbs", "xclbin"] = "gbs"


class Spec(Struct, forbid_unknown_fields=True):
    nodes: tuple[Node, ...] = field(default=(), name="node")
    libvirt: Guests | None = None
    cards: tuple[Card, ...] = field(default=(), name="card")
    parents: tuple[Parent, ...] = field(default=(), name="parent")
    selectors: tuple[Selector, ...] = field(default=(), name="device")
    bitstreams: tuple[Bitstream, ...] = field(default=(), name="bitstream")

    def __post_init__(self) -> None:
        addresses = [card.address for card in self.cards]
        if twice := [address for address in addresses if addresses.count(address) > 1]:
            raise ValueError(f"Two cards have the address {twice[0]}. Give each its own")
        if not self.selectors:
            raise ValueError("Nothing is selected. Add a [[device]] table, as in the agent's configuration")


def load_spec(source: str | Path) -> Spec:
    """A preset by its name, or a file."""
    presets = {path.stem: path for path in Path(str(files("splice.sim") / "presets")).glob("*.toml")}
    if str(source) not in presets and not Path(source).exists():
        known = f" The presets are: {', '.join(sorted(presets))}."
        raise Invalid(f"{source} is neither a preset nor a file.{suggestion(str(source), presets) or known}")
    return load(presets.get(str(source), Path(source)), Spec)
