"""The records of one kind, in memory, with their indexes."""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from splice.model.errors import Invalid
from splice.store.schema import LONGEST_KEY
from splice.store.sharing import share

type Watcher[R] = Callable[[R | None, R | None], None]  # called with the old and the new record
type Rule[R] = Callable[
    [list[tuple[R | None, R | None]]], None
]  # called with each record before and after an operation
_FEW = 4


class Journal:
    """What the open transaction changed, so that it can be stored or taken back."""

    def __init__(self) -> None:
        self.open = False
        self.entries: list[tuple[Table[Any], str, Any]] = []  # table, key, the record before
        self.before: dict[Table[Any], dict[str, Any]] = {}  # this and the next two are of one operation
        self.logged: list[dict[str, Any]] = []
        self.callbacks: list[Callable[[], object]] = []

    def begin(self) -> int:
        """Start an operation. Returns the length to undo it to."""
        self.open, self.before, self.logged, self.callbacks = True, {}, [], []
        return len(self.entries)

    def enforce(self) -> None:
        """Show each table's rules the operation's net changes."""
        for table, records in [(table, dict(records)) for table, records in self.before.items() if table.rules]:
            for rule in table.rules:
                rule([(old, table.get(key)) for key, old in records.items()])

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Roll back the block's records, log entries and callbacks if it raises. The operation stays open."""
        entry_count, log_count, callback_count = len(self.entries), len(self.logged), len(self.callbacks)
        before = {table: dict(records) for table, records in self.before.items()}
        try:
            yield
        except BaseException:
            self.undo(entry_count)
            self.before = before
            del self.logged[log_count:], self.callbacks[callback_count:]
            raise

    def undo(self, length: int) -> None:
        while len(self.entries) > length:
            table, key, old = self.entries.pop()
            table.apply(key, old)


class Table[R: msgspec.Struct]:
    """Records are immutable. `put` and `drop` work only inside `Store.write`."""

    def __init__(self, kind: str, record: type[R], key: Callable[[R], str], journal: Journal) -> None:
        self.kind = kind
        self.rows: dict[str, R] = {}
        self.get = self.rows.get
        self.decode = msgspec.json.Decoder(record).decode
        self.watchers: list[Watcher[R]] = []  # they also hear of changes that are then taken back
        self.rules: list[Rule[R]] = []  # run at the end of an operation and as part of it, so may refuse or write
        self._key, self._journal = key, journal

    def __getitem__(self, key: str) -> R:
        return self.rows[key]

    def all(self) -> list[R]:
        return list(self.rows.values())

    def before(self, key: str) -> R | None:
        """Inside an operation or a rule: the record as it was when the operation began."""
        old: R | None = self._journal.before.get(self, {}).get(key, self.get(key))
        return old

    def put(self, record: R) -> R:
        self._change(self._key(record), record)
        return record

    def drop(self, record: R) -> None:
        self._change(self._key(record), None)

    def _change(self, key: str, new: R | None) -> None:
        assert self._journal.open, "a record can change only inside Store.write"
        if (old := self.rows.get(key)) != new:
            if len(key) > LONGEST_KEY or "\0" in key:  # which only SQLite could store
                raise Invalid(f"The name of a {self.kind} may have {LONGEST_KEY} characters at most, and no NUL.")
            self._journal.entries.append((self, key, old))
            self._journal.before.setdefault(self, {}).setdefault(key, old)
            self.apply(key, new)

    def apply(self, key: str, new: R | None) -> None:
        old = self.rows.get(key)
        if new is None:
            self.rows.pop(key, None)
        else:
            share(new, old)
            self.rows[self._key(new)] = new
        for watcher in self.watchers:
            watcher(old, new)

    def index(self, values: Callable[[R], Collection[Hashable | None]]) -> Callable[[Hashable], list[R]]:
        """Return a look-up of the records for which `values` gives a value. None is not indexed."""
        keys: dict[Hashable, tuple[str, ...] | dict[str, None]] = {}  # most have few, and a tuple is far smaller

        def watch(old: R | None, new: R | None) -> None:
            if (before := values(old) if old else ()) == (after := values(new) if new else ()):
                return
            key = self._key(old or new)  # type: ignore[arg-type]
            if before:
                before, after = set(before).difference(after), set(after).difference(before)
            for value in before:
                if isinstance(having := keys.get(value, ()), dict) and len(having) > _FEW + 1:
                    del having[key]
                elif left := tuple([each for each in having if each != key]):
                    keys[value] = left
                else:
                    keys.pop(value, None)
            for value in after:
                if isinstance(having := keys.get(value, ()), dict):
                    having[key] = None
                elif value is not None and key not in having:
                    keys[value] = (*having, key) if len(having) < _FEW else dict.fromkeys((*having, key))

        self.watchers.append(watch)
        return lambda value: [self.rows[key] for key in keys.get(value, ())]

    def unique(self, value: Callable[[R], Hashable | None]) -> Callable[[Hashable], R | None]:
        """Return a look-up by a value that the operations keep unique. None is not indexed."""
        found: dict[Hashable, R] = {}

        def watch(old: R | None, new: R | None) -> None:
            if old and found.get(was := value(old)) is old:  # while catching up, another may have the value already
                del found[was]
            if new and (now := value(new)) is not None:
                found[now] = new

        self.watchers.append(watch)
        return found.get
