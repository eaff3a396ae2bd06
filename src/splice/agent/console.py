"""Whether the host's console is on a display adapter. `boot_vga` alone says only which one the firmware used."""

from splice.agent.machine import Machine, text
from splice.agent.scan import ADDRESS, Function

_CONSOLES = "/sys/class/vtconsole"


def has_console(machine: Machine, function: Function) -> bool:
    if not function.pci_class.startswith("03"):
        return False
    is_boot_display = machine.document(f"{function.path}/boot_vga").startswith(b"1")
    framebuffer = machine.link("/sys/class/graphics/fb0")
    if addresses := ADDRESS.findall(framebuffer):
        return addresses[-1] == function.address and _is_console_displayed(machine)
    if framebuffer:  # the firmware's, which the kernel draws into whatever driver the adapter has
        return is_boot_display
    return is_boot_display and not function.is_on_vfio and _is_console_displayed(machine)


def _is_console_displayed(machine: Machine) -> bool:
    """False only if sysfs shows that the virtual terminals are on the dummy console driver."""
    bound = [name for name in machine.names(_CONSOLES) if text(machine, f"{_CONSOLES}/{name}/bind") != "0"]
    return not bound or any("dummy" not in text(machine, f"{_CONSOLES}/{name}/name") for name in bound)
