"""The store of bitstreams, and which of them a region is to get."""

import hashlib
from collections.abc import AsyncIterable, AsyncIterator, Sequence

from splice.devices.records import Bitstream, Deployable, Fetch
from splice.devices.state import State, new_uuid
from splice.model.bitstream import Reader
from splice.model.errors import Invalid, NotFound, suggestion
from splice.model.profile import canonical

LARGEST = 2**31


async def receive(
    state: State, name: str, content: AsyncIterable[bytes], checksum: tuple[str, str] | None = None
) -> Bitstream:
    """Check a file and keep its content. Return the record to store. `checksum` is an algorithm and a digest."""
    digests = {each: hashlib.new(each) for each in ("sha256", *(checksum or ())[:1])}
    blob, reader = new_uuid(), Reader()

    async def checked() -> AsyncIterator[bytes]:
        async for piece in content:
            reader.feed(piece)
            if reader.size > LARGEST:
                raise Invalid(f"Bitstream {name} is over {LARGEST >> 30} GB, which no region holds.")
            for digest in digests.values():
                digest.update(piece)
            yield piece
        if checksum and (found := digests[checksum[0]].hexdigest()) != checksum[1].lower():
            raise Invalid(f"Bitstream {name} is damaged: its {checksum[0]} is {found}, not {checksum[1]}.")
        reader.header()

    await state.store.blobs.put(blob, checked())
    header = reader.header()
    about = header.interfaces, header.function_id, header.function_name
    return Bitstream(blob, state.clock(), name, digests["sha256"].hexdigest(), reader.size, *about)


def find(state: State, name: str) -> Bitstream:
    if bitstream := state.bitstreams.get(name):
        return bitstream
    hint = suggestion(name, state.bitstreams.rows) or " `splice bitstream list` shows them."
    raise NotFound(f"There is no bitstream {name}.{hint}")


def by_interface(state: State, wanted: Sequence[str]) -> dict[str, Bitstream]:
    """What each kind of region gets: the first wanted; of several, an upload before Glance's, then the newest."""
    found: dict[str, Bitstream] = {}
    for each in wanted:
        for bitstream in sorted(state.bitstreams_for(canonical(each)), key=lambda b: (bool(b.answers), -b.created)):
            found = dict.fromkeys(bitstream.interfaces, bitstream) | found
    return found


def fitting(state: State, wanted: Sequence[str], deployable: Deployable) -> Bitstream | None:
    found, region = by_interface(state, wanted), deployable.report.region
    return next((found[each] for each in region.interfaces if each in found), None) if region else None


def loaded(state: State, deployable: Deployable) -> Bitstream | None:
    region = deployable.report.region
    return next(iter(state.bitstreams_for(region.loaded)), None) if region and region.loaded else None


def may_come(state: State, wanted: Sequence[str]) -> list[str]:
    """What Glance should be asked for: all that no upload answers."""
    lookups = {each: state.bitstreams_for(canonical(each)) for each in wanted if state.has_glance}
    return [each for each, found in lookups.items() if all(bitstream.answers for bitstream in found)]


def ask_glance(tx: State, wanted: Sequence[str]) -> None:
    """Also for what it has given before, since an image may have been withdrawn or added."""
    for each in may_come(tx, wanted):
        tx.fetches.put(Fetch(each))


def spelt(wanted: Sequence[str]) -> str:
    return " or ".join(each.replace("_id=", " ").replace("_name=", " ") for each in wanted)


def misfit(state: State, wanted: Sequence[str], deployable: Deployable) -> str:
    """Why `fitting` finds nothing."""
    name, region = state.providers[deployable.provider].name, deployable.report.region
    if region is None:
        return f"{name} cannot be programmed by its driver, {state.devices[deployable.device].report.driver}"
    if found := by_interface(state, wanted):
        theirs = next(reversed(found.values())).interfaces[0]
        return f"{spelt(wanted)} is built for interface {theirs}, and {name} has {region.interfaces[0]}"
    return f"there is no {spelt(wanted)}; add it with `splice bitstream upload`"
