"""Smart NICs: which selected functions are the components of one card, and the top that stands for it."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from splice.agent import naming
from splice.agent.drivers import Driver
from splice.agent.machine import boot_id
from splice.agent.scan import vpd_serial
from splice.model.provider import COMPOSITE
from splice.protocol import DeployableReport, DeviceReport

Card = list[Driver]  # an accelerator first


def group(drivers: Mapping[str, Driver]) -> list[Card]:
    """By the operator's `card`, or else where an accelerator and a NIC under one root port have one VPD serial."""
    labelled: dict[object, Card] = defaultdict(list)
    unlabelled = [driver for driver in drivers.values() if not driver.selector.card]
    for driver in drivers.values():
        if driver.selector.card:
            labelled[driver.selector.card].append(driver)
    nics = [driver for driver in unlabelled if driver.kind == "nic"]
    for driver in unlabelled:
        near = [nic for nic in nics if nic.card.root_port == driver.card.root_port]
        if near and driver.kind in ("fpga", "qat", "other") and (serial := _serial(driver)):
            card = labelled[driver.card.root_port, serial]
            card += [driver] if card else [driver, *(nic for nic in near if _serial(nic) == serial)]
    cards = [sorted(card, key=lambda each: each.kind == "nic") for card in labelled.values()]
    return [card for card in cards if card[0].kind != "nic" and card[-1].kind == "nic"]


def strays(drivers: Mapping[str, Driver], cards: list[Card]) -> list[str]:
    joined = {driver.card.address for card in cards for driver in card}
    return [
        f"{address} is offered alone: the card {driver.selector.card!r} needs both an accelerator and a NIC."
        for address, driver in drivers.items()
        if driver.selector.card and address not in joined
    ]


def _serial(driver: Driver) -> str | None:
    """Read once in a boot, as that can take seconds."""
    if driver.note.vpd[0] != (boot := boot_id(driver.machine)) or driver.note.strayed:
        driver.note.vpd = boot, vpd_serial(driver.machine, driver.card) or driver.note.vpd[1]
    return driver.note.vpd[1]


def overlap(card: Card) -> str | None:
    """Why a group could not tell the card's accelerator from its NIC."""
    accelerator, nic = set[str](), set[str]()
    for driver in card:
        selector = driver.selector
        own = {selector.resource_class or naming.default_class(driver.card), *filter(None, [selector.pf_class])}
        if driver.kind == "nic":
            nic.update(own, driver.traits())
        else:
            network = {selector.nic_class, *driver.network_traits()} if selector.nic_class else set()
            nic.update(network)
            accelerator.update(own, selector.traits, naming.default_traits(driver.card), set(driver.traits()) - network)
    generic = {trait for driver in card for trait in naming.list_family_traits(driver.card, naming.GENERIC_FAMILY)}
    if both := sorted(accelerator & nic - generic):
        return f"The accelerator and the NIC of this card both have {' and '.join(both)}. Give each to one of them."
    return None


def crown(cards: list[Card], reports: dict[str, DeviceReport]) -> dict[str, DeviceReport]:
    """Put each card's components under a top, which has no units and all their traits."""
    for card in cards:
        addresses = [driver.card.address for driver in card]
        if reports[addresses[0]].deployables:
            traits = {trait for each in addresses for part in reports[each].deployables for trait in part.traits}
            top = DeployableReport(f"card_{addresses[0]}", (), tuple(sorted({COMPOSITE, *traits})))
            for address in addresses:
                parts = [replace(part, parent=top.key) for part in reports[address].deployables]
                reports[address] = replace(reports[address], deployables=(*parts, *[top] * (address == addresses[0])))
    return reports
