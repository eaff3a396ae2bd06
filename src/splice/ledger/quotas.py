"""Limits by project and class. They are a rule of the consumers' table, so no way of claiming gets round them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from splice.model.errors import OverQuota
from splice.model.provider import Consumer, Provider
from splice.store.store import Store
from splice.store.table import Table

DEFAULT = "*"
# A guest without NUMA nodes has only this class of a node. It locates memory that is already charged as MEMORY_MB.
_FLOATING_SHARE = frozenset({"CUSTOM_NUMA_MEMORY_MB"})
Changes = Sequence[tuple[Consumer | None, Consumer | None]]


class Quota(Struct, frozen=True):
    project: str
    limits: dict[str, int | None]  # None: no limit, whatever the default says


class Pair(Struct, frozen=True):
    """A consumer that holds the other end of a guest's move or resize."""

    uuid: str
    guest: str


class _Book:
    """A project's usage, brought up to date only for the guests that changed."""

    def __init__(self, stale: Iterable[str]) -> None:
        self.used, self.charges, self.stale = Counter[str](), dict[str, Counter[str]](), set(stale)


class Quotas:
    def __init__(
        self,
        store: Store,
        providers: Table[Provider],
        consumers: Table[Consumer],
        consumers_of: Callable[[str], list[Consumer]],
        list_charged_classes: Callable[[str, str], Iterable[str]],
    ) -> None:
        self._providers, self._consumers = providers, consumers
        self._consumers_of, self._list_charged_classes = consumers_of, list_charged_classes
        self.table = store.table("quota", Quota, "project")
        self._pairs = store.table("pair", Pair)
        self._pairs_of = self._pairs.index(lambda pair: (pair.guest,))
        self._books: dict[str, _Book] = {}
        self._waived: dict[str, Consumer | None] = {}
        consumers.watchers.append(self._consumer_changed)
        self._pairs.watchers.append(self._pair_changed)
        consumers.rules.append(self._enforce)

    def limits(self, project: str) -> dict[str, int]:
        merged = {name: n for each in (DEFAULT, project) if (q := self.table.get(each)) for name, n in q.limits.items()}
        return {name: limit for name, limit in merged.items() if limit is not None}

    def used(self, project: str) -> Counter[str]:
        if (book := self._books.get(project)) is None:
            if not (consumers := self._consumers_of(project)):
                return Counter()
            book = self._books[project] = _Book(self.guest(consumer.uuid) for consumer in consumers)
        for guest in book.stale:
            book.used.subtract(book.charges.pop(guest, ()))
            if charge := self.charge(
                each for each in map(self._consumers.get, self._ends(guest)) if each and each.project == project
            ):
                book.charges[guest] = charge
                book.used.update(charge)
        book.stale.clear()
        return +book.used

    def charge(self, ends: Iterable[Consumer]) -> Counter[str]:
        """What the consumers of one guest count as: of each class, what they have on the host that has the most."""
        devices, others = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        for consumer in ends:
            own = Counter[tuple[str, str]]()
            for uuid, amounts in consumer.allocations.items():
                if amounts.keys() == _FLOATING_SHARE:
                    continue
                provider = self._providers.get(uuid)  # the consumer may be one that went with its providers
                for name, amount in amounts.items():
                    for each in self._list_charged_classes(uuid, name):
                        # In a resize on one host the guest keeps devices under its old consumer, but not its CPUs.
                        (devices if provider and provider.budget else own)[
                            provider.root if provider else uuid, each
                        ] += amount
            others |= own
        charge = Counter[str]()
        for (_, name), amount in (devices + others).items():
            charge[name] = max(charge[name], amount)
        return charge

    def pair(self, consumer: str, guest: str) -> None:
        """Count a consumer as the other end of a guest, for as long as it exists."""
        if consumer != guest and self._consumers.get(consumer):
            self._pairs.put(Pair(consumer, self.guest(guest)))

    def waive(self, consumers: Iterable[str]) -> None:
        """Let what the running operation has given these consumers stand."""
        self._waived = {uuid: self._consumers.get(uuid) for uuid in consumers}

    def excess(self, project: str, more: Counter[str], counted: bool = False) -> str | None:
        """Why a project may not have more. `counted`: its usage includes this already."""
        for name, limit in self.limits(project).items():
            if more[name] > 0 and (had := self.used(project)[name] - more[name] * counted) + more[name] > limit:
                return (
                    f"Project {project} may have {limit} {name}. It has {had}, and this needs {more[name]} more. "
                    f"Release some, or ask an admin to raise the limit with `splice quota set`."
                )
        return None

    def guest(self, uuid: str) -> str:
        return pair.guest if (pair := self._pairs.get(uuid)) else uuid

    def _ends(self, guest: str) -> list[str]:
        """None, if it is itself another's end."""
        return [] if self._pairs.get(guest) else [guest, *(pair.uuid for pair in self._pairs_of(guest))]

    def _consumer_changed(self, old: Consumer | None, new: Consumer | None) -> None:
        self.invalidate((old, new))

    def invalidate_all(self) -> None:
        self._books.clear()

    def invalidate(self, consumers: Iterable[Consumer | None]) -> None:
        """Have what `consumers` count as computed again when their project's usage is next read."""
        for consumer in consumers if self._books else ():
            if consumer and (book := self._books.get(consumer.project)):
                book.stale.add(self.guest(consumer.uuid))
                if len(book.stale) > 1000 + 2 * len(book.charges):  # nobody reads it any more
                    del self._books[consumer.project]

    def _pair_changed(self, old: Pair | None, new: Pair | None) -> None:
        for book in self._books.values():
            book.stale.update(uuid for pair in (old, new) if pair for uuid in (pair.uuid, pair.guest))

    def _enforce(self, changes: Changes) -> None:
        """Refuse what leaves a project over a limit with more than it had. What only moves or shrinks is free to."""
        waived, self._waived = self._waived, {}
        self._follow_moves(changes)
        if not self.table.rows:
            return
        before = {
            each.uuid: old
            for old, new in changes
            if (each := old or new) and (waived.get(each.uuid) is not new or not new)
        }
        growth: dict[str, Counter[str]] = {}
        for ends in map(self._ends, {self.guest(uuid) for uuid in before}):
            now = [self._consumers.get(uuid) for uuid in ends]
            then = [before.get(uuid, each) for uuid, each in zip(ends, now, strict=True)]
            for project in {each.project for each in (*now, *then) if each}:
                for side, apply in ((now, Counter.update), (then, Counter.subtract)):
                    charge = self.charge(each for each in side if each and each.project == project)
                    apply(growth.setdefault(project, Counter()), charge)
        for project, more in growth.items():
            if reason := self.excess(project, more, counted=True):
                raise OverQuota(reason)

    def _follow_moves(self, changes: Changes) -> None:
        """Nova begins a migration by passing all that a guest has to a new consumer, and does not say so."""
        gone = [old for old, new in changes if old and not new]
        for each in gone:
            if pair := self._pairs.get(each.uuid):
                self._pairs.drop(pair)
        if len(changes) == 2 and len(gone) == 1:
            for old, new in changes:
                if new and not old and new.allocations == gone[0].allocations and not self._pairs_of(new.uuid):
                    self.pair(new.uuid, gone[0].uuid)
