"""Taking over the state of Placement and Cyborg, in one transaction."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from splice.devices import functions, offering
from splice.devices.lifecycle import ArqState, UnitState
from splice.devices.records import Arq, Attribute, Deployable, Device, Host, Unit
from splice.devices.state import State, new_uuid
from splice.ledger import budgets, names
from splice.model import profile as specs
from splice.model.budget import Budget, Hold
from splice.model.errors import Conflict, Invalid
from splice.model.profile import Profile
from splice.model.provider import Consumer, Provider, in_order
from splice.openstack.comparing import differences
from splice.protocol import DeployableReport, DeviceReport, Handle, ImportReport, Shape
from splice.snapshot import OldArq, OldDeployable, OldDevice, OldProfile, Snapshot
from splice.store.store import Rehearsed

_MOST_UNITS = 4096
_OLD_STATES = {"Initial": ArqState.INITIAL, "Unbound": ArqState.UNBOUND}


def take_over(tx: State, old: Snapshot, dry_run: bool) -> ImportReport:
    """Importing the same state twice changes nothing."""
    warnings: list[str] = []
    if not (tx.providers.rows or tx.hosts.rows or tx.profiles.rows):
        try:
            warnings = list(_Import(tx, old).run())
        except LookupError as error:
            raise Invalid(f"The source refers to what it lacks ({error}). Stop Nova's writes, and try again.") from None
    elif differences(tx, old):
        raise Conflict(
            "This server already has other providers, hosts or profiles, and nothing was imported. "
            "Import into a server with a new state folder, before any agent or Nova has reached it."
        )
    report = ImportReport(old.counts(), tuple(warnings), tuple(differences(tx, old)))
    if dry_run:
        raise Rehearsed(report)
    return report


class _Import:
    """Each step yields what the operator should know."""

    def __init__(self, tx: State, old: Snapshot) -> None:
        self.tx, self.old = tx, old
        self.bound: dict[str | None, list[OldArq]] = {}  # by provider
        for arq in old.arqs.values():
            if arq.instance and arq.handle:
                self.bound.setdefault(arq.provider, []).append(arq)
        self.classes = {each.deployable: each.value for each in old.attributes.values() if each.key == "rc"}

    def run(self) -> Iterator[str]:
        tx, old = self.tx, self.old
        for vocabulary, custom in ((tx.traits, old.traits), (tx.classes, old.classes)):
            for name in sorted(custom):
                names.ensure(tx, vocabulary, name)
        if not tx.foreign_placement:
            self._ledger()
        for uuid, profile in old.profiles.items():
            yield from self._profile(uuid, profile)
        for uuid, device in old.devices.items():
            self._device(uuid, device)
        for uuid, deployable in old.deployables.items():
            yield from self._deployable(uuid, deployable)
        for uuid, each in old.attributes.items():
            tx.attributes.put(Attribute(uuid, each.created, tx.deployables[each.deployable].uuid, each.key, each.value))
        for uuid, arq in old.arqs.items():
            yield from self._arq(uuid, arq)
        for host in tx.hosts.all():
            offering.refresh_host(tx, host)
            offering.attach(tx, host)
        for uuid in old.providers.keys() & tx.providers.rows.keys():
            tx.providers.put(replace(tx.providers[uuid], generation=old.providers[uuid].generation))
        tx.quotas.waive(tx.consumers.rows)

    def _ledger(self) -> None:
        tx, now = self.tx, self.tx.clock()
        for uuid, each in self.old.providers.items():
            names.check_traits(tx, each.traits)
            names.check_classes(tx, each.inventories)
            above = [uuid]
            while (parent := self.old.providers[above[-1]].parent) and parent not in above:
                above.append(parent)
            if parent or above[-1] != each.root:
                raise Invalid(f"The parents of {each.name} do not lead to its root. Move it in Placement first.")
            facts = each.parent, each.generation, each.inventories, in_order(each.traits), (*sorted(each.aggregates),)
            tx.providers.put(Provider(uuid, each.name, each.root, now, *facts))
        for uuid, who in self.old.consumers.items():
            held = {tx.providers[provider].uuid: amounts for provider, amounts in who.allocations.items()}
            tx.consumers.put(Consumer(uuid, who.project, who.user, held, who.type, who.generation, now))

    def _profile(self, uuid: str, old: OldProfile) -> Iterator[str]:
        tx = self.tx
        try:
            for spec in specs.clean_groups(old.groups, tx.classes.names(), tx.traits.names()):
                functions.ensure_names(tx, spec)
        except Invalid as error:
            if not all(
                re.fullmatch(r"[0-9]{1,3}", n) for s in old.groups for n in specs.entries(s, "resources").values()
            ):
                raise Invalid(f"Profile {old.name} cannot be used: {error} Delete it in Cyborg first.") from None
            yield f"Profile {old.name} is kept, but Splice would not create it: {error}"
        tx.profiles.put(Profile(uuid, old.name, old.groups, old.created, old.description))

    def _device(self, uuid: str, old: OldDevice) -> None:
        """It is not offered until the agent of its host has reported it."""
        tx = self.tx
        named = [host for host in tx.hosts_named(old.host) if host.name == old.host]
        host = named[0] if named else tx.hosts.put(Host(new_uuid(), tx.clock(), old.host, silent=True))
        card = DeviceReport(old.address, old.kind, "imported", old.vendor_id, old.product_id, model=old.model)
        tx.next_number("device", old.number)
        tx.devices.put(Device(uuid, old.created, old.number, host.uuid, card, old.disabled, imported=True))

    def _deployable(self, uuid: str, old: OldDeployable) -> Iterator[str]:
        """Its slots are only counted. Which unit each one is, the first report of its host decides."""
        tx, there, device = self.tx, self.old.providers.get(old.provider), self.tx.devices[old.device]
        shape, inventory = next(iter(there.inventories.items() if there else ()), (self.classes.get(uuid), None))
        if shape is None or shape not in tx.classes:
            raise Invalid(
                f"Neither Placement nor Cyborg knows the class of {old.name}. Restart its Cyborg agent first."
            )
        claims = {each.uuid: each.allocations[old.provider] for each in tx.consumers_on(old.provider)}
        holders = [arq.instance for arq in self.bound.get(old.provider, ())]
        held = sum(max(holders.count(who), claims.get(who or "", {}).get(shape, 0)) for who in {*holders, *claims})
        if (count := max(held, inventory.total if inventory else old.units)) > _MOST_UNITS:
            raise Invalid(f"{old.name} has {count} units, and a device may have {_MOST_UNITS}. Correct its inventory.")
        placements = tuple(1 << index for index in range(count))
        holds = tuple(Hold(shape, slots, user=who) for slots, who in zip(placements, holders, strict=False))
        if (budget := Budget(((shape, placements),), holds).claimed(claims)) is None:
            raise Invalid(f"{old.name} has allocations of more than {shape}. Remove the others in Placement first.")
        if provider := tx.providers.get(old.provider):
            tx.hosts.put(replace(tx.hosts[device.host], root=provider.parent))
        else:
            traits = in_order(name for name in (there.traits if there else ()) if name in tx.traits)
            provider = Provider(old.provider, old.name, old.provider, tx.clock(), traits=traits, detached=True)
        budgets.store(tx, replace(provider, guarded=True), budget)
        tx.next_number("deployable", old.number)
        report = DeployableReport(old.key, (Shape(shape, placements),))
        tx.deployables.put(Deployable(uuid, old.created, old.number, device.uuid, provider.uuid, report))
        if inventory is None:
            yield f"Placement has lost the inventory of {old.name}. Splice offers it again."
        elif inventory.reserved and not device.disabled:
            tx.devices.put(replace(device, disabled=True))
            yield f"{old.name} has reserved units in Placement, so it is disabled. `splice device enable` offers it."

    def _arq(self, uuid: str, old: OldArq) -> Iterator[str]:
        """Cyborg does not say who bound an ARQ. An allocation shows that it was Nova, and whose the server is."""
        tx, consumer = self.tx, self.old.consumers.get(old.instance or "")
        asked = list(specs.amounts(tx.profile(old.profile).groups[old.group])) or [""]
        owner = (consumer.project, consumer.user) if consumer else (old.project, "")
        arq = Arq(uuid, old.created, old.profile, old.group, asked[0], *owner, by_nova=consumer is not None)
        arq = replace(arq, hostname=old.host, provider=old.provider, instance=old.instance, updated=tx.clock())
        if old.instance and old.handle:
            tx.arqs.put(self._bind(arq, old.handle, old.handle_uuid))
            if consumer is None:
                yield f"ARQ {uuid} is bound to {old.instance}, which has no allocation. See `splice audit`."
        elif old.state in _OLD_STATES:
            tx.arqs.put(replace(arq, state=_OLD_STATES[old.state], hostname=None, provider=None, instance=None))
        else:
            failure = f"it was {old.state} when it was imported"
            tx.arqs.put(replace(arq, state=ArqState.BIND_FAILED, failure=failure, announce=arq.by_nova))
            yield f"ARQ {uuid} is {old.state} and has no device, so it is imported as BindFailed."

    def _bind(self, arq: Arq, handle: Handle, handle_uuid: str | None) -> Arq:
        tx = self.tx
        if (deployable := tx.deployable_with_provider(arq.provider)) is None:
            raise KeyError(arq.provider)
        others, shape = tx.units_on(deployable.uuid), deployable.report.shapes[0].resource_class
        if twin := next((unit for unit in others if unit.handle == handle), None):
            raise Invalid(f"ARQs {twin.arq} and {arq.uuid} hold the same unit. Delete one of their servers first.")
        where = tx.devices[deployable.device].host, deployable.uuid, shape, 1 << len(others)
        tx.units.put(Unit(str(handle.uuid or new_uuid()), arq.created, *where, UnitState.BOUND, 1, arq.uuid, handle))
        return replace(arq, state=ArqState.BOUND, resource_class=shape, handle=handle, handle_uuid=handle_uuid)
