"""What a card is called: for people, from the system's pci.ids, and for the scheduler, as a class and traits."""

import functools
import re
from pathlib import Path

from splice.agent.scan import Function
from splice.model.kinds import DEFAULT_CLASSES

PCI_IDS = ("/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids", "/usr/share/pci.ids")

# The word that Cyborg's traits use for each kind.
_FAMILIES = {"nvme": "SSD"}
GENERIC_FAMILY = "PCI"  # Cyborg's generic PCI driver gives these traits to a device of any kind
# Traits do not come from pci.ids: they must be the same on every host, whatever it has installed.
_VENDORS = {
    "1002": "AMD",
    "1022": "AMD",
    "102b": "MATROX",
    "10de": "NVIDIA",
    "10ee": "XILINX",
    "1344": "MICRON",
    "144d": "SAMSUNG",
    "14e4": "BROADCOM",
    "15b3": "MELLANOX",
    "19e5": "HUAWEI",
    "1bd4": "INSPUR",
    "1da3": "HABANA",
    "1e0f": "KIOXIA",
    "8086": "INTEL",
}


def custom(*words: str) -> str:
    return re.sub(r"[^A-Z0-9]+", "_", "_".join(("CUSTOM", *words)).upper())


def default_class(card: Function) -> str:
    return DEFAULT_CLASSES.get(card.kind, "CUSTOM_PCI")


def default_traits(card: Function) -> list[str]:
    if not card.vendor_id:
        return []
    traits = [custom(_get_vendor_name(card), card.product_id), *list_family_traits(card, GENERIC_FAMILY)]
    if card.kind != "other":
        traits += list_family_traits(card, _FAMILIES.get(card.kind, card.kind))
    if (card.vendor_id, card.product_id) == ("8086", "09c4"):  # the one board that Cyborg's Intel driver names
        traits.append("CUSTOM_FPGA_INTEL_PAC_ARRIA10")
    return traits


def list_family_traits(card: Function, family: str) -> list[str]:
    return [custom(family, _get_vendor_name(card)), custom(family, "PRODUCT_ID", card.product_id)]


def list_vgpu_traits(card: Function, type_name: str) -> list[str]:
    """Cyborg's trait for an NVIDIA vGPU type, which has the second word of `type_name`, as in "GRID T4-2B"."""
    words = type_name.split()
    return [custom("NVIDIA", card.product_id, words[1])] if card.vendor_id == "10de" and len(words) > 1 else []


def _get_vendor_name(card: Function) -> str:
    return _VENDORS.get(card.vendor_id, card.vendor_id)


@functools.cache
def names(vendor_id: str, product_id: str, files: tuple[str, ...] = PCI_IDS) -> tuple[str | None, str | None]:
    """The vendor's and the model's name, where they are known."""
    vendor = None
    if vendor_id and (path := next(filter(Path.is_file, map(Path, files)), None)):
        with path.open(encoding="utf-8", errors="replace") as lines:
            for line in lines:
                if vendor is None:
                    vendor = line[4:].strip() if line.startswith(f"{vendor_id} ") else None
                elif line.startswith(f"\t{product_id} "):
                    return vendor, line[5:].strip()
                elif line[0] not in "\t#\n":
                    break
    return vendor, None
