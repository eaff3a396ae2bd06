"""Boots a server on Nova's real libvirt driver, over Nova's own stand-in for libvirt, with the ARQs in $ARQS.

The host has the mdev $MDEV on the card at 0000:81:00.0. The domain's XML is written to $RESULT.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from nova.tests.fixtures import libvirt
from nova.tests.functional.libvirt import base
from nova.virt.libvirt.driver import LibvirtDriver


class Boot(base.ServersTestBase):
    microversion = "latest"

    def _setup_services(self):
        self.flags(api_paste_config=f"{sys.prefix}/etc/nova/api-paste.ini", group="wsgi")
        super()._setup_services()

    def test_boot(self):
        name = f"mdev_{os.environ['MDEV'].replace('-', '_')}_0000_81_00_0"
        mdev = libvirt.FakeMdevDevice(dev_name=name, type_id="nvidia-12", parent="pci_0000_81_00_0")
        self.start_compute(mdev_info=libvirt.HostMdevDevicesInfo({name: mdev}))
        spawn, arqs = LibvirtDriver.spawn, json.loads(os.environ["ARQS"])

        def with_accelerators(driver, *args, **kwargs):
            with mock.patch.object(driver, "_create_guest", wraps=driver._create_guest) as create:
                spawn(driver, *args, **kwargs | {"accel_info": arqs})
            Path(os.environ["RESULT"]).write_text(create.call_args.args[1])

        with mock.patch.object(LibvirtDriver, "spawn", with_accelerators):
            self._create_server(networks="none")
