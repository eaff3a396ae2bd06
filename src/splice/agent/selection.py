"""Combining the `[[device]]` tables that match one card."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from splice.agent.config import Selector

_MATCH_KEYS = ("address", "id", "parent")
_MODE_KEYS = ("vfs", "mdev_types", "vgpu")  # how the card is divided; at most one is set
_MODE_DEPENDENT_KEYS = (
    *_MODE_KEYS,
    "vgpu_types",
    "vgpu_default",
    "resource_class",
    "pf_class",
    "nic_class",
    "nic_traits",
)
_ADDITIVE_KEYS = ("traits", "nic_traits")


class MergedSelector(NamedTuple):
    selector: Selector
    warnings: list[str]
    error: str | None = None  # why the tables cannot be combined; `selector` is then the first alone


def merge_selectors(address: str, matches: Sequence[tuple[int, Selector]]) -> MergedSelector:
    """`matches` has the tables with their numbers, by precedence. Each key comes from the first that sets it."""
    (_, first), warnings = matches[0], list[str]()
    if len(matches) == 1:
        return MergedSelector(first, warnings)
    settings: dict[str, Any] = {key: getattr(first, key) for key in _MATCH_KEYS}
    for number, selector in matches:
        own_settings = {key: getattr(selector, key) for key in selector.explicit_keys if key not in _MATCH_KEYS}
        ignored = []
        if settings.keys() & _MODE_KEYS and _get_mode(settings) != _get_mode(own_settings) is not None:
            ignored = [key for key in own_settings if key in _MODE_DEPENDENT_KEYS]
        for key, value in own_settings.items():
            if key in ignored:
                continue
            if key in _ADDITIVE_KEYS:
                settings[key] = tuple(dict.fromkeys((*settings.get(key, ()), *value)))
            # An `address` table exists to override. Between tables of one precedence, a conflict is a likely mistake.
            elif settings.setdefault(key, value) != value and bool(selector.address) == bool(first.address):
                ignored.append(key)
        if ignored:
            keys = ", ".join(f"`{key}`" for key in sorted(ignored))
            warnings.append(f"[[device]] number {number}: another table overrides {keys} for {address}.")
    try:
        return MergedSelector(Selector(**settings), warnings)
    except ValueError as error:
        numbers = " and ".join(str(number) for number, _ in matches)
        return MergedSelector(first, warnings, f"[[device]] numbers {numbers} match {address} and conflict: {error}.")


def _get_mode(settings: dict[str, Any]) -> str | None:
    return next((key for key in _MODE_KEYS if settings.get(key)), None)
