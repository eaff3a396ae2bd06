"""Fetching the bitstreams that profiles, functions and binds want from Glance."""

import asyncio
import logging
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from splice.devices import bitstreams, programming
from splice.devices.records import Bitstream
from splice.devices.state import State
from splice.model import profile as specs
from splice.model.errors import Invalid
from splice.openstack.cloud import Cloud, pages
from splice.openstack.service import Refused

log = logging.getLogger(__name__)


class Image(Struct):
    id: str
    visibility: str
    owner: str | None
    size: int | None = None
    checksum: str | None = None  # MD5, which is all that an image from before Rocky has
    os_hash_algo: str | None = None
    os_hash_value: str | None = None


async def fetch(state: State, cloud: Cloud) -> None:
    """Answer every open question."""
    await _answer_all(state, cloud, list(state.fetches.rows))


async def recheck(state: State, cloud: Cloud) -> None:
    """Follow images that were added or withdrawn since they were asked for."""
    users = [each.groups for each in state.profiles.all()] + [each.groups for each in state.functions.all()]
    wanted = {each for groups in users for spec in groups for each in specs.wanted(spec)}
    wanted.update(each for copy in state.bitstreams.all() for each in copy.answers if "=" in each)
    await _answer_all(state, cloud, bitstreams.may_come(state, sorted(wanted)))


async def _answer_all(state: State, cloud: Cloud, questions: list[str]) -> None:
    """One that Glance fails on stays open, and holds up no other."""
    due = [_answer(state, cloud, wanted) for wanted in questions]
    for outcome in await asyncio.gather(*due, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


async def _answer(state: State, cloud: Cloud, wanted: str) -> None:
    found, error = list[Bitstream](), None
    images, ours = await _images(cloud, wanted), (await asyncio.to_thread(cloud.glance.login)).project_id
    for image in images:
        try:
            # A bitstream can attack its host, and any tenant can give an image any name or property.
            if image.visibility != "public" and image.owner != ours:
                raise Invalid(f"Image {image.id} is neither public nor in Splice's own project, so it is not trusted.")
            found.append(state.bitstreams.get(image.id) or await _download(state, cloud, image))
        except Invalid as refusal:
            error = str(refusal).rstrip(".")
            log.warning("%s", refusal)
    known = {each.id for each in state.bitstreams.all() if wanted in each.answers}
    if state.fetches.get(wanted) or known != {each.id for each in found}:
        await state.store.write(programming.fetched, state, wanted, found, error)


async def _images(cloud: Cloud, wanted: str) -> list[Image]:
    found = {}
    for key, value in _filters(*wanted.split("=", 1)):
        for image in await pages(cloud.glance, "/images", "images", status="active", **{key: value}):
            found[image["id"]] = msgspec.convert(image, Image)
    return list(found.values())


def _filters(kind: str, value: str) -> Iterator[tuple[str, str]]:
    """Glance takes what precedes a colon in an id or a name for an operator, unless `in:` and quotes say otherwise."""
    yield f"accel:{kind}", value
    if kind.startswith("bitstream_") and not {'"', "\\"} & set(value):  # it cannot quote those
        yield from ((key, f'in:"{value}"') for key in (("id", "name") if kind == "bitstream_id" else ("name",)))


async def _download(state: State, cloud: Cloud, image: Image) -> Bitstream:
    if not (digest := image.os_hash_value or image.checksum):
        raise Invalid(f"Image {image.id} has no checksum in Glance. Upload it again.")
    if (image.size or 0) > bitstreams.LARGEST:
        raise Invalid(f"Image {image.id} is over {bitstreams.LARGEST >> 30} GB, which no region holds.")
    content = cloud.glance.download(f"/images/{image.id}/file")
    try:
        return await bitstreams.receive(state, image.id, content, (image.os_hash_algo or "md5", digest))
    except Refused as error:
        # A response without a request ID is a proxy's, and says nothing about the image.
        raise Invalid(str(error)) if error.answer in (403, 404) and error.request_id else error from None
