"""As domain.py, on a host with the mdevs in $MDEVS: by UUID, the parent's address and the type."""

import json
import os
import re

import domain
from nova.tests.fixtures import libvirt


class Boot(domain.Boot):
    def start_compute(self, **_):
        devices = {}
        for uuid, (parent, kind) in json.loads(os.environ["MDEVS"]).items():
            name, parent = (re.sub("[-:.]", "_", each) for each in (f"mdev_{uuid}_{parent}", f"pci_{parent}"))
            devices[name] = libvirt.FakeMdevDevice(dev_name=name, type_id=kind, parent=parent)
        return super().start_compute(mdev_info=libvirt.HostMdevDevicesInfo(devices))
