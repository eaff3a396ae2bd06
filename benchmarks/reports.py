"""Reports of stand-in hosts, made from the report of one simulated host."""

import hashlib

from msgspec.structs import replace


def copy_report(report, host_name):
    """Return `report` as the host `host_name` would send it. Its cards have serials of their own."""

    def derive_serial(serial):
        return serial and hashlib.md5(f"{host_name}{serial}".encode()).hexdigest()[:16]

    devices = tuple(replace(device, serial=derive_serial(device.serial)) for device in report.devices)
    return replace(report, name=host_name, devices=devices, epoch=None, machine_id="")
