"""Which functions go to a guest together, and whether the other members of their IOMMU groups permit that.

An IOMMU group is not a card. A group can contain bridges and unrelated devices, which stay with the host, and a card
whose functions have ACS spans several groups.
"""

from collections.abc import Mapping

from splice.agent.config import Selector
from splice.agent.machine import Machine, target
from splice.agent.safety import Usage
from splice.agent.scan import Bus, Function, virtual_functions

# With VFIO's own, these are the drivers that set `driver_managed_dma`. Any other makes VFIO refuse the whole group.
_NO_DMA_DRIVERS = ("pci-stub", "pcieport")
# A graphics card's HDMI audio, USB-C controller and USB-C port manager.
_GPU_ACCESSORY_CLASSES = ("0403", "0c03", "0c80")


def list_companions(bus: Bus, function: Function, selected: Mapping[str, Selector]) -> list[Function]:
    """The functions that a guest gets with `function`: the rest of its card, and selected members of their groups."""
    unit = [function]
    for member in unit:  # it grows during the iteration
        siblings = [sibling for sibling in bus.list_slot_peers(member) if _is_accessory(sibling, member)]
        if member.manages_alveo and (selector := selected.get(member.address)) and selector.driver == "pci":
            siblings = bus.list_slot_peers(member)  # the management function controls the whole card
        peers = [peer for peer in bus.mates(member) if peer.address in selected]
        for companion in (*siblings, *peers):
            if all(companion.address != known.address for known in unit):
                unit.append(companion)
    return sorted(unit[1:], key=lambda companion: companion.address)


def _is_accessory(sibling: Function, card: Function) -> bool:
    """Whether a function in the slot of `card` belongs to it, and so goes with it even if it is not selected."""
    is_display = card.kind == "gpu" or card.pci_class.startswith("03")
    if sibling.group == card.group:
        return (is_display or card.kind == "fpga") and sibling.kind == "other" and not sibling.is_bridge
    # An integrated GPU shares its slot with the chipset's USB and crypto controllers, which have another vendor id.
    return is_display and sibling.vendor_id == card.vendor_id and sibling.pci_class.startswith(_GPU_ACCESSORY_CLASSES)


def find_assignment_error(
    machine: Machine, bus: Bus, usage: Usage, function: Function, selected: Mapping[str, Selector], whole: bool
) -> str | None:
    """Why a guest cannot be given `function`, a PF or a VF, with its companions. Without `whole`, only its VFs."""
    selector = selected.get(function.parent or function.address)
    error = usage.iommu.find_isolation_error(function, allow_unsafe=bool(selector and selector.allow_unsafe_isolation))
    if error or not whole:
        return error
    companions = [] if function.parent else list_companions(bus, function, selected)
    unit = {member.address: member for member in (function, *companions)}
    for member in unit.values():
        if error := usage.iommu.find_attach_error(member):
            return error
    for companion in companions:
        if error := _find_companion_error(machine, bus, function, companion, selected):
            return error
    for card in bus.list_slot_peers(function):
        is_other_unit = card.address in selected and card.address not in unit
        if is_other_unit and function.address in (other.address for other in list_companions(bus, card, selected)):
            return f"{function.address} is a function of the card {card.address}, and goes to a guest only with that."
    for member in unit.values():
        for peer in bus.list_group_peers(member):
            if peer.address not in unit and (error := _find_peer_error(usage, member, peer)):
                return f"{member.address} shares IOMMU group {member.group} with {peer.address}, {error}"
        directory = f"/sys/kernel/iommu_groups/{member.group}/devices"
        for name in () if member.parent else machine.names(directory):  # ACPI devices, and unreadable functions
            driver = "" if name in bus.functions else target(machine, f"{directory}/{name}/driver")
            if driver not in ("", "vfio-pci", *_NO_DMA_DRIVERS):
                return (
                    f"{member.address} shares IOMMU group {member.group} with {name}, "
                    f"which is bound to {driver}. Unbind that, or use another slot."
                )
    return None


def _find_companion_error(
    machine: Machine, bus: Bus, function: Function, companion: Function, selected: Mapping[str, Selector]
) -> str | None:
    is_in_group = companion.group == function.group
    prefix = f"{function.address} shares {f'IOMMU group {function.group}' if is_in_group else 'a card'}"
    prefix += f" with {companion.address}"
    if "nvme" in (function.kind, companion.kind):  # only a unit's first function is erased, and it alone
        return f"{prefix}, which is another device. Move it to a slot that isolates it (ACS)."
    selector = selected.get(companion.address)
    if (selector and (selector.vfs or selector.mdev_types or selector.vgpu)) or virtual_functions(machine, companion):
        return f"{prefix}, which is cut into VFs or mdevs. Offer both in that way, or both whole."
    if selector and _rank_function(bus, companion) < _rank_function(bus, function):
        return f"{prefix}, and goes to the same guest as that."
    return None


def _rank_function(bus: Bus, function: Function) -> tuple[bool, str]:
    """The lowest-ranked selected function represents its unit."""
    return any(_is_accessory(function, card) for card in bus.list_slot_peers(function)), function.address


def _find_peer_error(usage: Usage, member: Function, peer: Function) -> str | None:
    """Why a member of the group that does not go to the guest blocks it. The result continues a sentence."""
    if peer.kernel_driver in _NO_DMA_DRIVERS or (peer.is_bridge and not peer.kernel_driver):
        return None
    if peer.is_bridge:
        return (
            f"a bridge whose driver {peer.kernel_driver} makes VFIO refuse the group. Unbind it, or use another slot."
        )
    if member.parent or peer.parent:
        return "which is another device. Move the card to a slot that isolates its VFs (ACS)."
    if use := usage.by_host(peer):
        return f"which the host uses: {use}. Free that, or use a slot that isolates it (ACS)."
    has_host_driver = peer.kernel_driver and not peer.is_on_vfio
    # Another function or device of this type that has no host driver is probably meant for another guest.
    is_main_function = peer.slot == member.slot and (peer.kind != "other" or _is_accessory(member, peer))
    is_offerable = is_main_function or peer.pci_class[:2] == member.pci_class[:2]
    if has_host_driver or is_offerable:
        state = "not selected" if peer.slot == member.slot else "another device"
        state += f" and is bound to {peer.kernel_driver}" * bool(has_host_driver)
        advice = "Bind" if "nvme" in (member.kind, peer.kind) else "Select both to offer them as one unit, bind"
        return f"which is {state}. {advice} {peer.address} to pci-stub, or use a slot that isolates it (ACS)."
    if guest := usage.guests.defined.get(peer.address):
        return f"which {guest} holds. A group has only one guest, so remove it from that domain."
    return (claim := usage.nova.claim(peer)) and f"and a group has only one guest. {claim}"
