"""All records in memory, with the look-ups that operations need."""

import os
from collections import Counter
from collections.abc import Callable

from splice.chronicle import Span
from splice.devices.lifecycle import ArqState, UnitState
from splice.devices.records import (
    Arq,
    Attribute,
    Bitstream,
    Deployable,
    Device,
    Fetch,
    Function,
    Host,
    Published,
    Sequence,
    Session,
    Token,
    Unit,
)
from splice.ledger.state import Ledger
from splice.model.card_identity import get_card_identity
from splice.model.errors import Invalid, NotFound, suggestion
from splice.model.profile import Profile
from splice.model.provider import Provider
from splice.store.store import Store


def new_uuid() -> str:
    """Version 4. A bind makes several, and this takes a third of the time of str(uuid4())."""
    text = os.urandom(16).hex()
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-{'89ab'[int(text[16], 16) & 3]}{text[17:20]}-{text[20:]}"


def short(name: str) -> str:
    return name.partition(".")[0].lower()


def same_host(one: str, other: str) -> bool:
    """Whether two names are equal, or one is the other's short form."""
    return one.lower() in (other.lower(), short(other)) or short(one) == other.lower()


def best_named[T](name: str, found: list[T], name_of: Callable[[T], str]) -> list[T]:
    """Those with exactly this host name, else those whose name is its short or long form."""
    return [each for each in found if name_of(each) == name] or [e for e in found if same_host(name, name_of(e))]


class State(Ledger):
    def __init__(
        self, store: Store, clock: Callable[[], float], nova_roots: bool, foreign_placement: bool = False
    ) -> None:
        super().__init__(store, clock)
        self.nova_roots = nova_roots  # whether hosts wait for Nova to create their root providers
        self.foreign_placement = foreign_placement  # whether Nova keeps its claims in a stock Placement
        self.roots_like = self.providers.index(lambda p: () if p.parent or p.budget else (short(p.name),))
        self.detached = self.providers.index(lambda p: (True,) if p.detached else ())
        self._kinds: dict[tuple[tuple[str, ...], tuple[str, ...]], set[str]] = {}  # devices by classes and traits
        self.providers.watchers.append(self._sort_kinds)
        self.hosts = store.table("host", Host)
        self.hosts_like = self.hosts.index(lambda host: () if host.retired else (short(host.name),))
        self.host_with_credential = self.hosts.unique(lambda host: host.credential)
        self.hosts_with_machine_id = self.hosts.index(lambda host: (host.machine_id or None,))
        self.host_with_root = self.hosts.unique(lambda host: host.root)
        self.closed_hosts = self.hosts.index(lambda h: (True,) if not h.retired and (h.closed or not h.root) else ())
        self.devices = store.table("device", Device)
        self.disabled_devices = self.devices.index(lambda device: (True,) if device.disabled else ())
        self.devices_of = self.devices.index(lambda device: (device.host,))
        self.devices_with_identity = self.devices.index(lambda device: (get_card_identity(device.report),))
        self.duplicate_devices = self.devices.index(lambda device: (True,) if device.duplicate_of else ())
        self.leaving = self.devices.index(lambda device: (True,) if device.leaving else ())
        self.deployables = store.table("deployable", Deployable)
        self.deployables_of = self.deployables.index(lambda deployable: (deployable.device,))
        self.deployable_with_provider = self.deployables.unique(lambda deployable: deployable.provider)
        self.deployable_numbered = self.deployables.unique(lambda deployable: deployable.number)
        self.components_of = self.deployables.index(lambda deployable: (deployable.parent,))
        self.regions = self.deployables.index(lambda deployable: (True,) if deployable.report.region else ())
        self._sizes = Counter[tuple[str, int]]()  # deployables by class and number of placements
        self.deployables.watchers.append(self._count_sizes)
        self.attributes = store.table("attribute", Attribute)
        self.attributes_of = self.attributes.index(lambda attribute: (attribute.deployable,))
        self.units = store.table("unit", Unit)
        self.units_on = self.units.index(lambda unit: (unit.host, unit.deployable))
        self.withheld_units = self.units.index(lambda u: (True,) if u.state in ("cleaning", "quarantined") else ())
        self.unit_with_arq = self.units.unique(lambda unit: None if unit.aside else unit.arq)
        self.units_aside = self.units.index(lambda unit: (unit.arq,) if unit.aside else ())
        self.units_loading = self.units.index(lambda unit: (unit.bitstream,))
        self.programming = self.units.index(lambda u: (True,) if u.wanted and u.state is not UnitState.BOUND else ())
        self.bitstreams = store.table("bitstream", Bitstream, "id")
        self.bitstreams_for = self.bitstreams.index(lambda bitstream: bitstream.names)
        store.blobs.keepers.append(self.bitstreams.unique(lambda bitstream: bitstream.uuid))
        self.has_glance = False
        self.fetches = store.table("fetch", Fetch, "wanted")
        self.functions = store.table("function", Function, "name")
        self.function_for = self.functions.unique(lambda function: function.resource_class)
        self.profiles = store.table("profile", Profile)
        self.profile_named = self.profiles.unique(lambda profile: profile.name)
        self.arqs = store.table("arq", Arq)
        self.arqs_of_instance = self.arqs.index(lambda arq: (arq.instance,))
        self.arqs_of_project = self.arqs.index(lambda arq: (arq.project,))
        self.unbound_arq_counts = Counter[str]()  # by project: the ARQs that hold no unit
        self.arqs.watchers.append(self._count_unbound_arqs)
        self.unannounced = self.arqs.index(lambda arq: (True,) if arq.announce else ())
        self.published = store.table("published", Published)
        self.tokens = store.table("token", Token, "name")
        self.token_with_digest = self.tokens.unique(lambda token: token.digest)
        self._sequences = store.table("sequence", Sequence, "name")
        self.sessions = store.table("session", Session)
        self.spans = store.log("span", Span, keep=400 * 86400)  # by host, at the time that each ended
        self.days = store.log("day", dict[str, float], keep=3660 * 86400)  # seconds held by class; see usage.py

    def _count_sizes(self, old: Deployable | None, new: Deployable | None) -> None:
        for deployable, sign in ((old, -1), (new, 1)):
            for shape in deployable.report.shapes if deployable else ():
                self._sizes[shape.resource_class, len(shape.placements)] += sign

    def _count_unbound_arqs(self, old: Arq | None, new: Arq | None) -> None:
        for arq, sign in ((old, -1), (new, 1)):
            if arq and arq.state not in (ArqState.BIND_STARTED, ArqState.BOUND):
                self.unbound_arq_counts[arq.project] += sign

    def _sort_kinds(self, old: Provider | None, new: Provider | None) -> None:
        was, now = (p and p.budget and (tuple([name for name, _ in p.budget.shapes]), p.traits) for p in (old, new))
        if was != now:
            if old and was:
                self._kinds[was].remove(old.uuid)
                if not self._kinds[was]:
                    del self._kinds[was]
            if new and now:
                self._kinds.setdefault(now, set()).add(new.uuid)

    def device_samples(self) -> list[Provider]:
        """One of each kind of device: of those that have the same classes and traits."""
        return [self.providers[next(iter(uuids))] for uuids in self._kinds.values()]

    def units_each(self, resource_class: str) -> int:
        """The most units of a class that any one deployable has. A function counts as 1, as it does on an FPGA."""
        if self.function_for(resource_class):
            return int(any(n and resource_class in classes for classes, n in self.forest.rivals.items()))
        return max((size for (name, size), n in self._sizes.items() if n and name == resource_class), default=0)

    def classes_offered(self) -> set[str]:
        """Those that any deployable has, whether or not one fits now."""
        functions = [function.resource_class for function in self.functions.all()]
        return {name for (name, _), n in self._sizes.items() if n}.union(filter(self.units_each, functions))

    def units_of(self, arq: str) -> list[Unit]:
        """The unit that its guest gets, and then those held with it."""
        return [*filter(None, [self.unit_with_arq(arq)]), *self.units_aside(arq)]

    def named_by(self, name: str) -> str | None:
        keys = {f"trait:{name}", f"resources:{name}"}
        users: list[tuple[str, Profile | Function]] = [("device profile", each) for each in self.profiles.all()]
        users += [("function", each) for each in self.functions.all()]
        return next((f"{what} {each.name}" for what, each in users if any(keys & g.keys() for g in each.groups)), None)

    def profile_user(self, name: str) -> str | None:
        """What, besides ARQs, relies on a profile."""
        return None

    def get_next_revision(self) -> int:
        """Return the revision that the current transaction will have."""
        assert self.store.position, "a transaction begins by loading the current position"
        return self.store.position.revision + 1

    def next_number(self, name: str, at_least: int = 1) -> int:
        sequence = self._sequences.get(name)
        return self._sequences.put(Sequence(name, max(at_least, sequence.last + 1 if sequence else 1))).last

    def hosts_named(self, name: str) -> list[Host]:
        return best_named(name, self.hosts_like(short(name)), lambda host: host.name)

    def host(self, name: str) -> Host:
        """By name, short or full, or by its own or its root's uuid."""
        host = self.hosts.get(name.lower()) or self.host_with_root(name.lower())
        found = [host] if host and not host.retired else self.hosts_named(name)
        if len(found) > 1:
            raise Invalid(f"{name} could be {' or '.join(host.name for host in found)}. Give the full name.")
        if not found:
            hint = suggestion(name, (host.name for host in self.hosts.all() if not host.retired))
            message = f"There is no host {name or repr(name)}."
            error = NotFound(message + (hint or " `splice host list` shows them."))
            error.public_message = f"{message} Check its name, or leave the host out."
            raise error
        return found[0]

    def device(self, name: str) -> Device:
        """By its own or a part's uuid, or as HOST_ADDRESS, which means the card that is there now."""
        part = self.deployables.get(uuid := name.lower()) or self.deployable_with_provider(uuid)
        if device := self.devices.get(part.device if part else uuid):
            return device
        for host, address in ((name[:i], name[i + 1 :]) for i, letter in enumerate(name) if letter == "_"):
            devices = [device for each in self.hosts_named(host) for device in self.devices_of(each.uuid)]
            if found := [
                d for d in devices if d.report.address.lower() in (address.lower(), f"0000:{address.lower()}")
            ]:
                return min(found, key=lambda device: device.missing)
        raise NotFound(f"There is no device {name}. Give a name or uuid from `splice device list`.")

    def name_of(self, device: Device) -> str:
        return f"{self.hosts[device.host].name}_{device.report.address}"

    def profile(self, name: str) -> Profile:
        """By name or uuid."""
        if profile := self.profile_named(name) or self.profiles.get(name):
            return profile
        hint = suggestion(name, (profile.name for profile in self.profiles.all()))
        raise NotFound(f"There is no device profile {name}.{hint or ' `splice profile list` shows them.'}")
