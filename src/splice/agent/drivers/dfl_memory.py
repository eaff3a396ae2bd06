"""Zeroing the DRAM of an Intel FPGA card through Linux's dfl-emif driver. No PCI reset clears it."""

from fnmatch import filter as filter_names

from splice.agent.machine import Fault, Machine, read_attribute
from splice.agent.scan import Function, dfl_parts

_EMIF_FEATURE_ID = 0x9  # of the management engine's external memory interface


def clear_memory(machine: Machine, card: Function) -> bool:
    """Zero every memory bank that can be zeroed. Return whether the card has banks and all of them were."""
    results = [_clear_controller(machine, card, path) for path in _list_controllers(machine, card)]
    return bool(results) and all(results)


def _list_controllers(machine: Machine, card: Function) -> list[str]:
    if not (engines := dfl_parts(machine, card, "fme")):
        raise Fault(f"{card.address} shows no management engine to clear its memory. Load the dfl-fme driver.")
    features = [f"{engine}/{name}" for engine in engines for name in filter_names(machine.names(engine), "dfl_dev.*")]
    return [path for path in features if int(read_attribute(machine, f"{path}/feature_id"), 16) == _EMIF_FEATURE_ID]


def _clear_controller(machine: Machine, card: Function, path: str) -> bool:
    if not machine.exists(f"{path}/driver"):
        machine.run("modprobe", "dfl-emif")
    if not machine.exists(f"{path}/driver"):
        raise Fault(f"The memory of {card.address} cannot be cleared: dfl-emif did not bind. Check the kernel's log.")
    names = machine.names(path)
    controls = filter_names(names, "inf*_clear")  # only revision 0 of the feature has these
    for name in controls:
        bank = name.removesuffix("_clear")
        try:
            if read_attribute(machine, f"{path}/{bank}_init_done") != "1":
                raise Fault(f"Memory bank {bank} of {card.address} is not initialized. Power-cycle the host.")
            machine.write(f"{path}/{name}", "1")
        except OSError as error:
            raise Fault(f"Clearing memory bank {bank} of {card.address} failed: {error.strerror}.") from None
    return bool(controls) or not filter_names(names, "inf*_init_done")
