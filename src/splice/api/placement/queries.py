"""Query strings, by microversion."""

import re
from collections.abc import Mapping
from typing import NoReturn
from uuid import UUID

from msgspec.structs import replace

from splice.api.placement.bodies import UUID_LIKE, newest
from splice.api.routing import Call
from splice.devices import serving, wishes
from splice.devices.state import State
from splice.ledger import names
from splice.ledger.providers import matching
from splice.model.errors import Invalid
from splice.model.profile import MARKER, Spec
from splice.model.provider import Amounts
from splice.model.request import Group, Request
from splice.solver.candidates import CEILING, solve

Query = dict[str, list[str]]
Filter = tuple[tuple[frozenset[str], ...], frozenset[str]]  # one of each set is required; none of the last

MAX_MEMBER_OF = 64
BAD_VALUE = "placement.query.bad_value"
_GROUP_KEYS = {"resources": 10, "required": 17, "member_of": 21, "in_tree": 31}
_WIDE_KEYS = {"limit": 16, "group_policy": 25, "root_required": 35, "same_subtree": 36}
_SUFFIXES = {33: "([a-zA-Z0-9_-]{1,64})?", 25: "([1-9][0-9]*)?", 0: "()"}
_NOVA_PROFILE = "device_profile_"  # how Nova begins the suffix of a profile's group
_NOVA_GROUP = re.compile(_NOVA_PROFILE + r"(\d+?)(?:[0-9a-f]{8}-[0-9a-f-]{27})?")  # its number, and a port's uuid
_MARKER = re.compile(MARKER + "([0-9A-F]{32})")


def refuse(reason: str) -> NoReturn:
    raise Invalid(f"Invalid query string parameters: {reason}")


def parameters(call: Call, known: Mapping[str, int] | None) -> Query:
    """Each parameter's values. `known` gives the first microversion of each that is allowed."""
    query = {key: value if isinstance(value, list) else [value] for key, value in call.request.params.items()}
    for key in query:
        if known is not None and known.get(key, 99) > call.version:
            refuse(f"Additional properties are not allowed ({key!r} was unexpected)")
    return query


def uuid(value: str, name: str) -> str:
    if not UUID_LIKE.match(value := value.strip()):
        refuse(f"Expected {name!r} parameter to be a format of uuid. {value!r} is not a 'uuid'")
    return value


def group(call: Call, query: Query, suffix: str) -> Group:
    resources, tree = query.get("resources" + suffix), query.get("in_tree" + suffix)
    return Group(
        suffix,
        [_resources(each) for each in resources][-1] if resources else {},
        *_traits(query.get("required" + suffix, []), call.version),
        *_aggregates(query.get("member_of" + suffix, []), call.version, suffix),
        in_tree=uuid(tree[-1], "in_tree") if tree else None,
    )


def check_names(call: Call, group: Group) -> None:
    names.check_classes(call.state, group.resources, context="Invalid resource class in resources parameter: ")
    names.check_traits(call.state, group.forbidden.union(*group.required))


def candidates_request(call: Call) -> tuple[Request, int | None]:
    """The request and its limit."""
    query = parameters(call, None)
    groups = [group(call, query, suffix) for suffix in _suffixes(call, query)]
    limit, policy = query.get("limit", [None])[0], query.get("group_policy", [None])[0]
    for value in query.get("limit", ()):
        if not re.fullmatch("[1-9][0-9]{0,99}", value):
            refuse(f"limit {value!r} is not a positive integer. Failed validating 'pattern'")
    for value in query.get("group_policy", ()):
        if value not in ("none", "isolate"):
            refuse(f"group_policy {value!r} is not one of ['none', 'isolate']")
    root_required, root_forbidden = _root_traits(query.get("root_required", []))
    subtrees = tuple(frozenset(map(str.strip, each.split(","))) for each in query.get("same_subtree", ()))
    _check_subtrees(groups, subtrees) if call.version >= 36 else _check_orphans(groups)
    if clashes := [
        f"required{each.suffix}: ({', '.join(sorted(traits))})"
        for each in groups
        for traits in each.required
        if traits <= each.forbidden
    ]:
        keys = ", ".join(sorted(clashes))
        raise Invalid(f"Conflicting required and forbidden traits found in the following traits keys: {keys}")
    if not policy and sum(bool(each.suffix) for each in groups) > 1:
        raise Invalid(
            'The "group_policy" parameter is required when specifying more than one "resources{N}" parameter.'
        )
    if call.services.serves_accelerators:
        if limit is None and any(trait.startswith(MARKER) for each in groups for trait in each.forbidden):
            # Nova drops its limit for server groups, to see every host. Every order of their devices is no use to it.
            limit = str(min(max(1000, len(call.state.forest.members)), CEILING))
        profiles = [_profile_group(call.state, each) for each in groups]
        groups = [_from_profile(each, bool(call.state.devices.rows)) for each in groups]
    names.check_traits(call.state, root_required | root_forbidden)
    request = Request(tuple(groups), policy == "isolate", root_required, root_forbidden, subtrees, call.version >= 29)
    for number, each in enumerate(groups):
        try:
            check_names(call, each)
        except Invalid:
            if not _empty_before(call, request, number):
                raise
            break
    if call.services.serves_accelerators:
        for name in (name for each in groups if not each.suffix for name in each.resources):
            if serving.companions(call.state, name):
                raise Invalid(f"{name} stands for several parts of one card. Ask for it as resources1={name}:1.")
        enriched = (wishes.enrich(call.state, *each) for each in zip(groups, profiles, strict=True))
        request = replace(request, groups=tuple(enriched))
    return request, int(limit) if limit else None


def _empty_before(call: Call, request: Request, number: int) -> bool:
    """Upstream stops at the first thing that nothing matches, and answers 200 despite an unknown name after it."""
    state, faulty = call.state, request.groups[number]
    if request.root_required or request.root_forbidden:
        required = tuple(frozenset([trait]) for trait in request.root_required)
        if all(each.parent for each in matching(state, Group(required=required, forbidden=request.root_forbidden))):
            return True
    alone = (replace(request, groups=(each,), subtrees=(), nested=True) for each in request.groups[:number])
    if not all(solve(state.forest, each, 1).candidates for each in alone):
        return True
    classes_known = all(name in state.classes for name in faulty.resources)
    return classes_known and bool(faulty.member_of) and not matching(state, Group(member_of=faulty.member_of))


def _profile_group(state: State, group: Group) -> Spec | None:
    """The group of a profile that Nova made this one from, with the keys that it dropped."""
    for trait in group.forbidden:
        if (marker := _MARKER.fullmatch(trait)) and (match := _NOVA_GROUP.fullmatch(group.suffix)):
            profile = state.profiles.get(str(UUID(marker[1])))
            if profile and int(match[1]) < len(profile.groups):
                return profile.groups[int(match[1])]
    return None


def _from_profile(group: Group, we_have_devices: bool) -> Group:
    """Only our providers can serve a group that Nova took from a profile, unless profiles are still Cyborg's."""
    markers = {trait for trait in group.forbidden if trait.startswith(MARKER)}
    if markers or (we_have_devices and group.suffix.startswith(_NOVA_PROFILE)):
        return replace(group, forbidden=group.forbidden - markers, ours=True)
    return group


def _suffixes(call: Call, query: Query) -> list[str]:
    keys, suffix = [key for key, since in _GROUP_KEYS.items() if call.version >= since], newest(call, _SUFFIXES)
    pattern, found = re.compile(f"(?:{'|'.join(keys)}){suffix}"), dict[str, None]()
    for key in query:
        if match := pattern.fullmatch(key):
            found[match[1] or ""] = None
        elif _WIDE_KEYS.get(key, 99) > call.version:
            if call.version < 25:
                refuse(f"Additional properties are not allowed ({key!r} was unexpected)")
            refuse(f"{key!r} does not match any of the regexes: {', '.join(f'^{each}{suffix}$' for each in keys)}")
    if call.version < 25 and "resources" not in query:
        refuse("'resources' is a required property")
    return list(found)


def _resources(text: str) -> Amounts:
    amounts = {}
    for item in text.split(","):
        if item.count(":") != 1:
            raise Invalid(
                "Badly formed resources parameter. Expected resources query string parameter in form: "
                f"?resources=VCPU:2,MEMORY_MB:1024. Got: {item if text.strip() else 'empty string'}."
            )
        name, amount = item.split(":")
        try:
            amounts[name] = int(amount)
        except ValueError:
            raise Invalid(f"Requested resource {name} expected positive integer amount. Got: {amount}.") from None
        if amounts[name] < 1:
            raise Invalid(f"Requested resource {name} requires amount >= 1. Got: {amount}.")
    return amounts


def _traits(values: list[str], version: int) -> Filter:
    required, forbidden = [], set[str]()
    for value in values if version >= 39 else values[-1:]:
        items = [item.strip() for item in value.removeprefix("in:").split(",")]
        barred = {item.lstrip("!") for item in items if item.startswith("!")}
        if value.startswith("in:"):
            form = "in:HW_CPU_X86_VMX,CUSTOM_MAGIC"
            if version < 39:
                refuse(f"The format '{form}' only supported since microversion 1.39. Got: {value}")
            if barred:
                refuse(f"The format '{form}' does not support forbidden traits. Got: {value}")
            required.append(frozenset(items))
        else:
            form = f"HW_CPU_X86_VMX,{'!' * (version >= 22)}CUSTOM_MAGIC"
            required += [frozenset([item]) for item in items if not item.startswith("!")]
        if "" in items or "" in barred or (barred and version < 22):
            refuse(f"Expected 'required' parameter value of the form: {form}. Got: {value}")
        forbidden |= barred
    return tuple(required), frozenset(forbidden)


def _root_traits(values: list[str]) -> tuple[frozenset[str], frozenset[str]]:
    if len(values) > 1:
        raise Invalid("Query parameter 'root_required' may be specified only once.", "placement.query.duplicate_key")
    sets, forbidden = _traits(values, 35)
    required = frozenset[str]().union(*sets)
    if clashes := ", ".join(sorted(required & forbidden)):
        raise Invalid(f"Conflicting required and forbidden traits found in root_required: {clashes}", BAD_VALUE)
    return required, forbidden


def _aggregates(values: list[str], version: int, suffix: str) -> Filter:
    if len(values) > 1 and version < 24:
        raise Invalid(f"Multiple member_of{suffix} parameters are not supported before microversion 1.24.")
    if len(values) > MAX_MEMBER_OF:
        raise Invalid(f"A group may have at most {MAX_MEMBER_OF} member_of parameters. List aggregates with 'in:'.")
    required, forbidden = [], set[str]()
    for value in values:
        listed = value.removeprefix("!")
        if "," in listed and not listed.startswith("in:"):
            raise Invalid(
                "Multiple values for 'member_of' must be prefixed with the 'in:' or '!in:' keyword using the valid "
                f"microversion. Got: {value}"
            )
        uuids = frozenset(listed.removeprefix("in:").split(","))
        if not all(map(UUID_LIKE.match, uuids)):
            refuse(f"Expected 'member_of' parameter to contain valid UUID(s). Got: {value}")
        if listed == value:
            required.append(uuids)
        elif version < 32:
            raise Invalid(f"Forbidden member_of{suffix} parameters are not supported in the specified microversion.")
        else:
            forbidden |= uuids
    return tuple(required), frozenset(forbidden)


def _check_subtrees(groups: list[Group], subtrees: tuple[frozenset[str], ...]) -> None:
    named = frozenset[str]().union(*subtrees)
    if "" in named:
        raise Invalid("Empty string (unsuffixed group) can not be specified in `same_subtree`.", BAD_VALUE)
    if not any(each.resources for each in groups):
        raise Invalid(
            "There must be at least one resources or resources[$S] parameter.", "placement.query.missing_value"
        )
    if loose := [each.suffix for each in groups if not each.resources and each.suffix not in named]:
        message = "Resourceless suffixed group request should be specified in `same_subtree` query param"
        raise Invalid(f"{message}: {loose} is not.", BAD_VALUE)
    if unknown := sorted(named.difference(each.suffix for each in groups)):
        raise Invalid(f"Real suffixes should be specified in `same_subtree`: no group has {unknown}.", BAD_VALUE)


def _check_orphans(groups: list[Group]) -> None:
    empty = [each for each in groups if not each.resources]
    for what, keys in (
        ("traits", [f"required{each.suffix}" for each in empty if each.required]),
        ("member_of", [f"member_of{each.suffix}" for each in empty if each.member_of or each.not_member_of]),
    ):
        if keys:
            raise Invalid(
                f"All {what} parameters must be associated with resources. "
                f"Found the following orphaned {what} keys: {', '.join(keys)}"
            )
    if empty:
        raise Invalid("All request groups must specify resources.")
    if not groups:
        raise Invalid("At least one request group (`resources` or `resources{$S}`) is required.")
