"""What the solver is asked for."""

from msgspec import Struct

from splice.model.provider import Amounts


class Group(Struct, frozen=True):
    """A request group. With a suffix one provider serves all of it; without, each class may come from another."""

    suffix: str = ""
    resources: Amounts = {}
    required: tuple[frozenset[str], ...] = ()  # one trait of each set
    forbidden: frozenset[str] = frozenset()
    member_of: tuple[frozenset[str], ...] = ()  # one aggregate of each set
    not_member_of: frozenset[str] = frozenset()
    in_tree: str | None = None  # any provider of the tree
    ours: bool = False  # only providers of our own devices
    preferred: tuple[tuple[str | frozenset[str], int], ...] = ()  # a trait or hint, or any of several, and its worth
    affinity: str = ""  # all devices of the groups with this value share such a link; see `clean_affinity`


class Request(Struct, frozen=True):
    groups: tuple[Group, ...]
    isolate: bool = False  # no two groups with a suffix on one provider
    root_required: frozenset[str] = frozenset()
    root_forbidden: frozenset[str] = frozenset()
    subtrees: tuple[frozenset[str], ...] = ()  # suffixes; the provider of one of them is above those of the rest
    nested: bool = True  # whether two providers of one tree may be used
    companies: bool = True  # whether shapes' rules for one consumer apply; only an explanation goes without
    ranked: bool = False  # whether the policy orders hosts even if no device is asked for
    beside: frozenset[str] = frozenset()  # providers that the guest has already, and that new ones should be near
