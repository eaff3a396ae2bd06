"""What projects use."""

from collections import Counter
from collections.abc import Iterable

from splice.ledger.state import Ledger
from splice.model.provider import Consumer


def consumers(ledger: Ledger, project: str, user: str | None) -> list[Consumer]:
    return [consumer for consumer in ledger.consumers_of(project) if user in (None, consumer.user)]


def total(consumers: Iterable[Consumer]) -> Counter[str]:
    usage = Counter[str]()
    for consumer in consumers:
        for amounts in consumer.allocations.values():
            for name, amount in amounts.items():
                usage[name] += amount
    return usage
