"""The map of the fleet."""

from collections import Counter
from functools import lru_cache
from typing import Annotated, get_args

from more_itertools import chunked
from msgspec import Meta, Struct

from splice.api.dashboard.visit import Visit
from splice.api.native.signature import Text
from splice.devices import census
from splice.devices.census import Card, Tally, Tone

SIDE = 10  # a page has a square of hosts, which is one block of the map
TONES: tuple[Tone, ...] = get_args(Tone)


class Look(Struct, frozen=True):
    """A host, as far as a class goes."""

    status: str
    tone: Tone
    tones: frozenset[Tone]
    kinds: dict[str, list[Card]]


async def show_fleet(
    visit: Visit, *, q: Text = "", tone: Tone | None = None, of: Text = "", page: Annotated[int, Meta(ge=1)] = 1
) -> bytes | None:
    if not visit.may("GET /hosts"):
        visit.go_to(visit.url("capacity"))
        return None
    fleet, hosts, word = visit.fleet, visit.state.hosts.rows, q.lower()
    await fleet.settle()
    cards = fleet.cards()
    selected_cards = census.select_cards(cards, of)
    looks = {tally: _look(tally, selected_cards.intersection(tally.cards) if of else None) for tally in fleet.alike}
    looks = {tally: look for tally, look in looks.items() if (look.kinds or not of) and tone in (None, *look.tones)}
    found = [(hosts[uuid].name, look) for uuid in fleet.in_order() if (look := looks.get(fleet.tallies[uuid]))]
    if word:
        found = [each for each in found if word in each[0].lower()]
        if len(found) == 1 and found[0][0].lower() == word and not (tone or of):
            visit.go_to(visit.url("hosts", found[0][0]))
            return None
    blocks = list(chunked(found, SIDE**2))
    page = min(page, len(blocks) or 1)
    totals = Counter(dict.fromkeys(TONES, 0))
    for card in selected_cards:
        totals[card.tone] += cards[card]
    return visit.page(
        "fleet",
        asked={"q": q, "tone": tone, "of": of},
        page=page,
        found=len(found),
        hosts=blocks[page - 1] if blocks else (),
        blocks=[(block[0][0], block[-1][0], *_drawn(block)) for block in blocks] if blocks[1:] else (),
        totals=totals,
        statuses=fleet.statuses(),
        failed_host_count=fleet.count_failed_hosts(),
        classes=census.units(cards),
    )


@lru_cache(2**14)
def _look(tally: Tally, selected_cards: frozenset[Card] | None) -> Look:
    kinds: dict[str, list[Card]] = {}
    for card in sorted(tally.cards, key=lambda card: (card.kind != "gpu", card.kind)):
        if selected_cards is None or card in selected_cards:
            kinds.setdefault(card.kind, []).append(card)
    tones: set[Tone] = {card.tone for cards in kinds.values() for card in cards}
    if tally.status == "silent" or tally.has_failed:
        tones.add("broken")
    main = {card.tone for card in next(iter(kinds.values()), ())}  # a host whose GPUs are held is full, NICs or not
    shown = main | (tones & {"broken", "cleaning"}) | ({"part"} if {"free", "held"} <= main else set())
    ranked: tuple[Tone, ...] = ("broken", "cleaning", "part", "held", "free")
    status = "failed" if tally.has_failed and tally.status == "up" else tally.status
    return Look(status, next((each for each in ranked if each in shown), "off"), frozenset(tones), kinds)


def _drawn(block: list[tuple[str, Look]]) -> tuple[dict[Tone, str], int]:
    """One path for each tone, since a browser is slow with 10,000 elements; and how many hosts are broken."""
    cells: dict[Tone, list[str]] = {}
    for cell, (_, look) in zip(_CELLS, block, strict=False):
        cells.setdefault(look.tone, []).append(cell)
    return {tone: "".join(each) for tone, each in cells.items()}, len(cells.get("broken", ()))


_CELLS = [f"M{x * 7} {y * 7}h6v6h-6z" for y in range(SIDE) for x in range(SIDE)]
