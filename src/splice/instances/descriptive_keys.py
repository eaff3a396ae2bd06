"""Telling extra specs that only describe a flavor, which are stored, from those that Splice would have to act on."""

import re
from collections.abc import Collection
from difflib import get_close_matches

from splice.model.errors import Invalid

PCI_ALIAS = "pci_passthrough:alias"
_HOST_FILTER_NAMESPACES = ("aggregate_instance_extra_specs", "capabilities")
_NOVA_NAMESPACES = (
    *_HOST_FILTER_NAMESPACES, "accel", "group_policy", "hw", "hw_rng", "hw_video", "os", "pci_passthrough", "quota",
    "resources", "trait", "vmware",
)  # fmt: skip
_REQUEST = re.compile(r"(resources?|traits?)[\w-]*:|pci_passthrough:|accel:device_profile", re.IGNORECASE)
_SPLICE_NAME = re.compile(r"alias|device_profile|cpu_policy|mem_page_size|numa_\w+(\.\d+)?|CUSTOM_\w+")


def is_descriptive(key: str, classes: Collection[str], traits: Collection[str]) -> bool:
    """Return whether `key` is neither in one of Nova's namespaces nor like a misspelling of a key that is."""
    namespace, name = key.partition(":")[0].lower(), key.rpartition(":")[2]
    if "=" in key or _REQUEST.search(key) or _SPLICE_NAME.fullmatch(name) or name in classes or name in traits:
        return False
    is_novas = re.match("hw(?![a-z])", namespace) or get_close_matches(namespace, _NOVA_NAMESPACES, 1, cutoff=0.8)
    return bool(name and key.isprintable() and not is_novas)


def check_description(value: str) -> None:
    """A missing quote or separator can put the next property into this one's value."""
    if match := _REQUEST.search(value):
        raise Invalid(f"its value contains {match[0]!r}, which would be ignored there. Make that a key of its own.")


def get_unsupported_reason(key: str) -> str | None:
    """Return the advice for a key of Nova's that has a replacement."""
    if key == PCI_ALIAS:
        return (
            "Splice has no PCI aliases. Ask for the devices with resources:PGPU=N or accel:device_profile, "
            "or give `splice flavor import` the alias with --nova-config or --alias."
        )
    if key.partition(":")[0] in _HOST_FILTER_NAMESPACES:
        return "Splice does not choose hosts by this key. Give those hosts a trait, and use trait:CUSTOM_NAME=required."
    return None
