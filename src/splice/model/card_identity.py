"""What identifies a card wherever it is plugged in."""

from typing import Protocol

type CardIdentity = tuple[str, str, str, str]


class Card(Protocol):
    @property
    def address(self) -> str: ...
    @property
    def vendor_id(self) -> str: ...
    @property
    def product_id(self) -> str: ...
    @property
    def serial(self) -> str | None: ...


def get_card_identity(card: Card) -> CardIdentity | None:
    """Return the identity of `card`, or None if it has no serial."""
    return build_card_identity(card.address, card.vendor_id, card.product_id, card.serial)


def is_same_card(old: Card, new: Card) -> bool:
    """Return whether two cards of one machine have the same address and ids, and serials that do not differ."""
    same_serial = old.serial == new.serial or not (old.serial and new.serial)
    return same_serial and (old.address, old.vendor_id, old.product_id) == (new.address, new.vendor_id, new.product_id)


def build_card_identity(address: str, vendor_id: str, product_id: str, serial: str | None) -> CardIdentity | None:
    # The ports of one card share its serial, so the PCI function number is part of the identity.
    return (vendor_id, product_id, serial, address.rpartition(".")[2]) if serial else None
