"""Messages for quotas, and for declaring profiles, functions, flavors and quotas all at once."""

from typing import Annotated, Literal

from msgspec import Meta

from splice.hosting import FlavorSpec
from splice.protocol import Command, FunctionSpec, Message, ProfileSpec

Kind = Literal["function", "profile", "flavor", "quota"]
Limits = Annotated[dict[str, Annotated[int, Meta(ge=0, le=2**53)] | None], Meta(max_length=1000)]  # None: unlimited
_MOST = Meta(max_length=5000)


class QuotaSpec(Command, frozen=True):
    """Other classes keep their limits."""

    limits: Limits
    unset: Annotated[tuple[str, ...], Meta(max_length=1000)] = ()  # these follow the default again


class QuotaView(Message, frozen=True):
    project: str  # "*" for the default
    limits: dict[str, int | None]  # its own
    defaults: dict[str, int | None]  # for the classes of which it has no limit of its own
    used: dict[str, int]
    warnings: tuple[str, ...] = ()  # only in the answer to a change


class ProjectQuota(Command, frozen=True):
    project: str
    limits: Limits


class Declaration(Command, frozen=True):
    """A kind that is left out is left alone, even by `prune`."""

    function: Annotated[list[FunctionSpec], _MOST] | None = None
    profile: Annotated[list[ProfileSpec], _MOST] | None = None
    flavor: Annotated[list[FlavorSpec], _MOST] | None = None
    quota: Annotated[list[ProjectQuota], _MOST] | None = None


class Edit(Message, frozen=True):
    """Of one object, as lines such as `vcpus: 8`."""

    kind: Kind
    name: str
    action: Literal["create", "change", "delete"]
    removed: tuple[str, ...]
    added: tuple[str, ...]


class Difference(Message, frozen=True):
    edits: tuple[Edit, ...]
    unchanged: int
    digest: str  # of the edits
    warnings: tuple[str, ...] = ()
    applied: bool = False
