"""How this API spells links, times and ids."""

import time
from functools import lru_cache
from uuid import UUID

from splice.api.routing import Call
from splice.api.urls import get_origin
from splice.model.errors import Invalid


def base(call: Call) -> str:
    return f"{get_origin(call.request)}{call.prefix}/v2"


def links(url: str) -> list[dict[str, str]]:
    return [{"href": url, "rel": "self"}]


@lru_cache(512)
def when(seconds: float | None) -> str | None:
    return None if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(seconds))


def as_uuid(value: object, field: str) -> str:
    try:
        return str(UUID(str(value).strip()))
    except ValueError:
        raise Invalid(f"{field}: {value!r} is not a UUID, such as {UUID(int=1)}.") from None
