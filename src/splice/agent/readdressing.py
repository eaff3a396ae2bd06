"""Keeps what the agent remembers about a card with that card when its PCI address changes."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from splice.agent.scan import Function
from splice.agent.state import Note
from splice.model.card_identity import build_card_identity


def move_notes(notes: dict[str, Note], cards: Mapping[str, Function], serials: Mapping[str, str | None]) -> None:
    """Move each of `notes` to the address at which `serials` has its card. All three are keyed by address."""
    identities = {
        address: build_card_identity(address, cards[address].vendor_id, cards[address].product_id, serial)
        for address, serial in serials.items()
    }
    counts = Counter(identities.values())
    addresses = {identity: address for address, identity in identities.items() if identity and counts[identity] == 1}
    new_addresses = {}
    for old_address, note in notes.items():
        vendor_id, _, product_id = note.ids.partition(":")
        if identity := build_card_identity(old_address, vendor_id, product_id, note.serial):
            new_addresses[old_address] = addresses.get(identity, old_address)
    unmoved = {old for old, new in new_addresses.items() if old == new and identities.get(old) in addresses}
    unmoved = {address for address in unmoved if notes[address].serial == serials[address]}
    moves = {old: new for old, new in new_addresses.items() if old != new and new not in unmoved}
    notes |= {new: _move_note(notes.pop(old), old, new) for old, new in moves.items()}


def _move_note(note: Note, old_address: str, new_address: str) -> Note:
    """The card was out of the agent's sight, so its free units are dirty, and its VFs have other addresses."""
    uplinks = frozenset(new_address if address == old_address else address for address in note.uplinks)
    return replace(note, strayed=True, stains=frozenset(), vfs={}, uplinks=uplinks)
