"""Choosing how to erase an NVMe drive, erasing it, and verifying that the data is gone."""

import secrets
from typing import NamedTuple

from splice.agent.drivers.nvme_cli import Controller
from splice.agent.drivers.nvme_contents import choose_sample_blocks
from splice.agent.drivers.nvme_structures import SANITIZE_FAILED, SANITIZE_SUCCEEDED
from splice.agent.machine import BLOCK, Fault
from splice.protocol import CleaningReport


class EraseMethod(NamedTuple):
    name: str
    sanitize_action: int | None = None


_SANITIZE_METHODS = {  # by bit of SANICAP, strongest first
    1: EraseMethod("NVMe sanitize (crypto erase)", 4),
    2: EraseMethod("NVMe sanitize (block erase)", 2),
    4: EraseMethod("NVMe sanitize (overwrite)", 3),
}
CRYPTO_FORMAT = EraseMethod("NVMe format (cryptographic erase)")
FORMAT = EraseMethod("NVMe format (user data erase)")
WRITE_ZEROES = EraseMethod("zeroes written to every block")


def choose_method(controller: Controller, *, is_whole_drive: bool) -> EraseMethod:
    """Return the strongest method. Unless `is_whole_drive`, it must not affect other controllers' namespaces."""
    identity = controller.identity
    for bit, method in _SANITIZE_METHODS.items():
        if is_whole_drive and identity.sanicap & bit:
            return method
    if identity.has_format and (is_whole_drive or not identity.format_affects_all_namespaces):
        return CRYPTO_FORMAT if identity.has_crypto_format else FORMAT
    return WRITE_ZEROES


def describe_method(method: EraseMethod, *, is_whole_drive: bool) -> CleaningReport:
    scope = "the drive's whole capacity" if is_whole_drive else "the VF's namespaces"
    if method.sanitize_action:
        return CleaningReport(method.name, f"all user data in {scope}, its spare blocks, caches and memory buffers")
    if method == WRITE_ZEROES:
        return CleaningReport(method.name, f"every addressable block of {scope}, but not old copies in spare blocks")
    return CleaningReport(method.name, f"all user data in {scope}, but not the controller's memory buffers")


def finish_earlier_sanitize(controller: Controller, method: EraseMethod) -> None:
    """A drive rejects I/O and most admin commands while it sanitizes, and after a failure until a sanitize succeeds."""
    if method.sanitize_action and controller.wait_for_sanitize() == SANITIZE_FAILED:
        _run_sanitize(controller, method.sanitize_action)


def erase_and_verify(controller: Controller, method: EraseMethod) -> None:
    """Erase at least the attached namespaces. Random markers that are written first must be gone afterwards."""
    machine, disks, marker = controller.machine, controller.wait_for_disks(), secrets.token_bytes(BLOCK)
    marked = [(namespace, block) for namespace in disks for block in choose_sample_blocks(namespace.size_bytes, 1)]
    for namespace, block in marked:
        machine.write_block(f"/dev/{disks[namespace]}", block, marker)
    if method.sanitize_action:
        _run_sanitize(controller, method.sanitize_action)
    elif method == WRITE_ZEROES:
        for disk in disks.values():
            machine.run("blkdiscard", "--zeroout", f"/dev/{disk}", timeout=controller.timeout)
    else:
        for namespace in disks:  # a format can make the kernel rescan, and rename the other disks
            controller.format_securely(namespace, controller.disks()[namespace.nsid])
    names = controller.disks()
    for namespace, block in marked:
        if machine.read_block(path := f"/dev/{names[namespace.nsid]}", block) == marker:
            raise Fault(f"{controller.address} reported that it was erased, but {path} still holds its data.")


def _run_sanitize(controller: Controller, action: int) -> None:
    controller.start_sanitize(action)
    if controller.wait_for_sanitize() not in SANITIZE_SUCCEEDED:
        raise Fault(f"{controller.address} reports that sanitizing failed.")
