"""A generated /sys, with the directories and links that Linux has."""

import os

from splice.agent.config import Config, Selector
from splice.agent.survey import survey


class SysfsTree:
    def __init__(self, root):
        self.root = root

    def write_file(self, path, content=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{content}\n")

    def add_link(self, path, target):
        link = self.root / path
        link.parent.mkdir(parents=True, exist_ok=True)
        (self.root / target).mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(self.root / target, link.parent))

    def add_function(self, address, pci_id, pci_class, group, driver=None, **attributes):
        """Returns its directory, relative to the root."""
        directory, (vendor, product) = f"devices/pci0000:00/{address}", pci_id.split(":")
        files = {"vendor": f"0x{vendor}", "device": f"0x{product}", "class": f"0x{pci_class}"}
        for name, content in (files | attributes).items():
            self.write_file(f"{directory}/{name}", content)
        self.add_link(f"bus/pci/devices/{address}", directory)
        self.add_link(f"{directory}/iommu_group", f"kernel/iommu_groups/{group}")
        self.add_link(f"kernel/iommu_groups/{group}/devices/{address}", directory)
        if driver:
            self.add_link(f"{directory}/driver", f"bus/pci/drivers/{driver}")
        return directory


def create_drivers(machine, *selectors):
    devices, _ = survey(machine, Config(selectors=tuple(Selector(**selector) for selector in selectors)), {})
    return {address: device.driver for address, device in devices.items()}
