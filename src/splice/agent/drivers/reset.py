"""Resetting the PCI functions of a unit, with a method that is known by name and known to have succeeded.

Left to itself, Linux tries each entry of `reset_method` until one succeeds, and does not report which. A function that
never completes its function-level reset (FLR) then falls through to `pm`, a D3hot cycle that keeps device memory.
"""

import errno
from collections.abc import Sequence
from itertools import groupby

from splice.agent.machine import Fault, Machine, read_attribute
from splice.agent.scan import PCI, Function
from splice.protocol import CleaningReport

BUS_RESET = "secondary bus reset"
# By their names in `reset_method`. `pm` is left out on purpose.
_FUNCTION_METHODS = frozendict(
    device_specific="device-specific reset",
    acpi="ACPI reset",
    flr="function-level reset",
    af_flr="function-level reset",
)
_BUS_METHODS = ("bus", "cxl_bus")
_PCIE_CAPABILITY, _FLR_CAPABLE = 0x10, 1 << 28
# NVIDIA's gpu-admin-tools clears the memory of Pascal and later GPUs with a bus reset. Their ids overlap Maxwell's.
_SELF_CLEARING_IDS = (range(0x15F0, 0x1600), range(0x1725, 0x1730), range(0x1B00, 0x10000))


def reset_functions(machine: Machine, functions: Sequence[Function]) -> CleaningReport:
    """Reset every one of `functions`, which VFIO has, and no other function. Raise `Fault` unless all were reset."""
    methods: dict[Function, str] = {}
    for _, members in groupby(sorted(functions, key=get_bus_id), get_bus_id):
        methods |= _reset_bus_members(machine, list(members))
    for function in functions:
        if not is_responding(machine, function.address):
            raise Fault(_describe_timeout(function))
    clears = dict.fromkeys(_describe_effect(function, methods[function]) for function in _list_main(functions))
    return CleaningReport(" and ".join(dict.fromkeys(methods[function] for function in functions)), "; ".join(clears))


def is_responding(machine: Machine, address: str) -> bool:
    """Reads the revision and class, because the vendor id of a healthy VF is all ones too."""
    return machine.read(f"{PCI}/{address}/config", 8, 4) not in (b"", b"\xff" * 4)


def get_bus_id(function: Function) -> str:
    """The domain and bus number, such as "0000:41"."""
    return function.address.rpartition(":")[0]


def _list_main(functions: Sequence[Function]) -> list[Function]:
    """The first function, and any other that has memory of its own."""
    return [functions[0], *(function for function in functions[1:] if function.kind in ("gpu", "fpga"))]


def _reset_bus_members(machine: Machine, functions: list[Function]) -> dict[Function, str]:
    """Reset functions of one bus. Return the name of the method that each got."""
    enabled = {function: _read_methods(machine, function) for function in functions}
    chosen = {function: _choose_function_method(methods) for function, methods in enabled.items()}
    unresettable = [function for function, method in chosen.items() if not method]
    if unresettable or any(function.kind == "gpu" for function in functions):
        if not (obstacle := _try_bus_reset(machine, enabled)):
            return dict.fromkeys(functions, BUS_RESET)
        if unresettable:
            function = unresettable[0]
            offered = "only a `pm` reset, which keeps its memory" if "pm" in enabled[function] else "no function reset"
            raise Fault(
                f"{function.address} has {offered}, and its bus cannot be reset: {obstacle}. "
                "Select it with `reset = false` and a `clean_command`."
            )
    for function, method in chosen.items():
        _reset_with_method(machine, function, method, enabled[function])
    return {function: _FUNCTION_METHODS[method] for function, method in chosen.items()}


def _choose_function_method(methods: list[str]) -> str:
    return next((method for method in methods if method in _FUNCTION_METHODS), "")


def _read_methods(machine: Machine, function: Function) -> list[str]:
    if machine.exists(path := f"{function.path}/reset_method"):
        return read_attribute(machine, path).split()
    # Linux before 5.15 has no `reset_method`, and tries FLR before `pm`.
    return ["flr"] if machine.exists(f"{function.path}/reset") and _supports_flr(machine, function) else []


def _supports_flr(machine: Machine, function: Function) -> bool:
    config = machine.read(f"{function.path}/config", 0, 256).ljust(264, b"\0")
    offset = config[0x34] & 0xFC
    for _ in range(48):  # a broken capability list may loop
        if offset < 0x40:
            break
        if config[offset] == _PCIE_CAPABILITY:
            return bool(int.from_bytes(config[offset + 4 : offset + 8], "little") & _FLR_CAPABLE)
        offset = config[offset + 1] & 0xFC
    return False


def _try_bus_reset(machine: Machine, enabled: dict[Function, list[str]]) -> str | None:
    """Reset the bus of the functions in `enabled`, or return why the topology does not allow it."""
    first, addresses = next(iter(enabled)), {function.address for function in enabled}
    if first.parent:
        return "it is a VF"
    neighbors = {name for name in machine.names(PCI) if name.startswith(f"{get_bus_id(first)}:")} - addresses
    if neighbors:
        return f"that would also reset {min(neighbors)}"
    if len(enabled) == 1 and machine.exists(f"{first.path}/reset_method"):
        if not (method := next((method for method in enabled[first] if method in _BUS_METHODS), None)):
            return "its `reset_method` does not list `bus`"
        _reset_with_method(machine, first, method, enabled[first])
        return None
    # sysfs resets a bus only for a function that is alone on it.
    try:
        machine.reset_bus(list(dict.fromkeys(function.group or 0 for function in enabled)), first.address)
    except OSError as error:
        if error.errno == errno.ENODEV:
            return "it is a root bus, or the kernel forbids it for this device"
        raise Fault(_describe_failure(first, error)) from None
    return None


def _reset_with_method(machine: Machine, function: Function, method: str, enabled: list[str]) -> None:
    """Reset `function` with `method` alone, and then restore its `enabled` methods."""
    path, has_alternatives = f"{function.path}/reset_method", enabled != [method]
    try:
        if has_alternatives:
            machine.write(path, method)
        machine.write(f"{function.path}/reset", "1")
    except OSError as error:
        raise Fault(_describe_failure(function, error)) from None
    finally:
        if has_alternatives and not machine.find_blocked_call(function.address):
            _restore_methods(machine, function, enabled)


def _restore_methods(machine: Machine, function: Function, methods: list[str]) -> None:
    path = f"{function.path}/reset_method"
    try:
        machine.write(path, " ".join(methods))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        # Function 0 lists `bus` from before its siblings were enumerated, and Linux does not accept that again.
        machine.write(path, "default")


def _describe_failure(function: Function, error: OSError) -> str:
    if error.errno == errno.ENOTTY:  # the method is supported, so this is the kernel's 60 s timeout
        return _describe_timeout(function)
    return f"Resetting {function.address} failed: {(error.strerror or str(error)).rstrip('.')}."


def _describe_timeout(function: Function) -> str:
    return (
        f"Resetting {function.address} failed: it did not respond afterwards. "
        "Check the kernel's log, power-cycle the host, and run `splice device clean`."
    )


def _describe_effect(function: Function, method: str) -> str:
    state = "the VF's registers and queues" if function.parent else "registers and queues"
    if function.kind == "gpu" and not function.parent and method == BUS_RESET and _clears_memory(function):
        return f"{state}, and GPU memory; not firmware or settings stored on the card"
    if function.kind in ("gpu", "fpga"):
        return f"{state}; not known to clear {function.kind.upper()} memory"
    return state if function.parent else f"{state}; not known to clear on-card memory, firmware or stored settings"


def _clears_memory(gpu: Function) -> bool:
    return gpu.vendor_id == "10de" and any(int(gpu.product_id, 16) in ids for ids in _SELF_CLEARING_IDS)
