"""Moving a PCI function between the host's driver and VFIO."""

import contextlib

from splice.agent.machine import Fault, Machine, target, text
from splice.agent.scan import PCI


def driver_of(machine: Machine, address: str) -> str:
    return target(machine, f"{PCI}/{address}/driver")


def is_bound(machine: Machine, address: str) -> bool:
    # A variant driver may have any name, and kernels before 6.1 have no vfio-dev.
    return "vfio" in driver_of(machine, address) or machine.exists(f"{PCI}/{address}/vfio-dev")


def bind(machine: Machine, address: str) -> None:
    """Give the function to the variant driver that the kernel has for it, or else to vfio-pci."""
    if is_bound(machine, address):
        return
    modules = []
    with contextlib.suppress(Fault):  # no module has the alias before Linux 5.15
        alias = f"vfio_{text(machine, f'{PCI}/{address}/modalias')}"
        modules = machine.run("modprobe", "--resolve-alias", alias).decode().split()
    module = next((name for name in modules if name != "vfio_pci"), "vfio_pci")
    if not machine.exists(f"/sys/module/{module}/drivers"):
        machine.run("modprobe", module)
    names = [name.removeprefix("pci:") for name in machine.names(f"/sys/module/{module}/drivers")]
    move(machine, address, names[0] if names else "vfio-pci")


def move(machine: Machine, address: str, driver: str = "") -> None:
    """Give the function to `driver`, or with none to whichever the host would choose."""
    current = driver_of(machine, address)
    if driver and current == driver:
        return
    machine.write(f"{PCI}/{address}/driver_override", driver)
    if current:
        machine.write(f"/sys/bus/pci/drivers/{current}/unbind", address)
    machine.write("/sys/bus/pci/drivers_probe", address)
    if driver and driver_of(machine, address) != driver:  # drivers_probe succeeds even when the probe fails
        raise Fault(f"The {driver} driver did not take {address}. The kernel's log says why.")


def is_with_host(machine: Machine, address: str) -> bool:
    overridden = text(machine, f"{PCI}/{address}/driver_override") not in ("", "(null)")
    return not overridden and not is_bound(machine, address)


def release(machine: Machine, address: str) -> None:
    if not is_with_host(machine, address):
        move(machine, address)
