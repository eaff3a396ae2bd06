"""Translating a flavor's `pci_passthrough:alias` into request groups, given the definitions of Nova's aliases."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import msgspec
import os_resource_classes
import os_traits
from oslo_config import cfg

from splice.agent import naming
from splice.agent.scan import Function
from splice.instances.descriptive_keys import PCI_ALIAS
from splice.instances.specs import AFFINITY
from splice.model.errors import Invalid
from splice.model.problems import Problems
from splice.protocol import DeviceView

_ALIAS_OPTIONS = (("pci", "alias"), ("default", "pci_alias"))  # the second is the name before Nova 15
_OMITTED = "none"


class Alias(msgspec.Struct, frozen=True):
    """One value of Nova's `[pci] alias`."""

    name: str
    vendor_id: str = ""
    product_id: str = ""
    device_type: str = ""
    resource_class: str = ""
    traits: str = ""  # separated by commas
    numa_policy: Literal["required", "preferred", "socket", "legacy"] = "legacy"
    is_omitted: bool = False


def read_nova_aliases(path: Path) -> list[Alias]:
    sections: dict[str, dict[str, list[str]]] = {}
    try:
        cfg.ConfigParser(str(path), sections).parse()
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}.") from None
    except (cfg.ParseError, UnicodeDecodeError) as error:
        raise Invalid(f"{path} is not a configuration file of Nova's: {error}.") from None
    return [
        _decode_alias(value, str(path))
        for section, options in sections.items()
        for option, values in options.items()
        if (section.lower(), option) in _ALIAS_OPTIONS
        for value in values
    ]


def _decode_alias(text: str, source: str) -> Alias:
    try:
        return msgspec.json.decode(text, type=Alias)
    except msgspec.DecodeError as error:
        raise Invalid(f"{source}: the alias {text[:100]!r} is not valid: {error}.") from None


def parse_alias_option(text: str) -> Alias:
    """Parse Nova's JSON, NAME=VENDOR:PRODUCT, NAME=CLASS[,TRAIT...] or NAME=none."""
    if text.lstrip().startswith("{"):
        return _decode_alias(text, "--alias")
    name, _, definition = (part.strip() for part in text.partition("="))
    if ids := re.fullmatch(r"([0-9a-fA-F]{4}):([0-9a-fA-F]{4})", definition):
        return Alias(name, vendor_id=ids[1], product_id=ids[2])
    if not (name and re.fullmatch(r"[\w\s,-]+", definition)):
        raise Invalid(f"--alias {text!r} is not NAME=VENDOR:PRODUCT, NAME=CLASS[,TRAIT], NAME=none or Nova's JSON.")
    resource_class, _, traits = definition.partition(",")
    return Alias(name, resource_class=resource_class.strip(), traits=traits, is_omitted=definition == _OMITTED)


def group_by_name(aliases: Iterable[Alias]) -> dict[str, set[Alias]]:
    groups = defaultdict(set)
    for alias in aliases:
        groups[alias.name.strip()].add(alias)
    return groups


def translate_aliases(
    properties: Mapping[str, str | int],
    aliases: Mapping[str, set[Alias]],
    list_devices: Callable[[], Sequence[DeviceView]],
) -> dict[str, str | int]:
    """Return `properties` with one request group for each alias in place of `PCI_ALIAS`."""
    translated, problems, numa_policies = dict(properties), Problems(), set[str]()
    for name, count in _parse_requests(str(translated.pop(PCI_ALIAS, ""))).items():
        with problems.collect(f"{PCI_ALIAS}: "):
            alias = _get_definition(name, aliases)
            if alias.is_omitted:
                continue
            resource_class, traits = _resolve_alias(alias, list_devices)
            suffix = "_" + re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:50]
            while any(key.startswith((f"resources{suffix}:", f"trait{suffix}:")) for key in translated):
                suffix += "_"
            translated[f"resources{suffix}:{resource_class}"] = str(count)
            translated |= {f"trait{suffix}:{trait}": "required" for trait in traits}
            numa_policies.add(alias.numa_policy)
    problems.raise_all()
    if AFFINITY not in translated and numa_policies - {"legacy"}:  # as in Nova, the flavor's own policy prevails
        if len(numa_policies) > 1:
            raise Invalid(f"{PCI_ALIAS}: its aliases differ in numa_policy. Give them one, or set {AFFINITY}.")
        translated[AFFINITY] = numa_policies.pop()
    return translated


def _parse_requests(text: str) -> Counter[str]:
    counts = Counter[str]()
    for item in filter(str.strip, text.split(",")):
        if not (match := re.fullmatch(r"\s*([^:]+?)\s*:\s*([1-9][0-9]{0,8})\s*", item)):
            raise Invalid(f"{PCI_ALIAS}: {item.strip()!r} is not NAME:COUNT, such as a100:2.")
        counts[match[1]] += int(match[2])
    return counts


def _get_definition(name: str, aliases: Mapping[str, set[Alias]]) -> Alias:
    if name not in aliases:
        raise Invalid(
            f"the alias {name!r} is defined in Nova's configuration. Give that file with --nova-config, or give "
            f"--alias {name}=VENDOR:PRODUCT or --alias {name}=PGPU, to turn it into a resources: key."
        )
    alias, *alternatives = aliases[name]
    if alternatives:
        raise Invalid(
            f"the alias {name!r} has {len(alternatives) + 1} alternatives. Give their devices one `resource_class` "
            f"or trait, and name it with --alias {name}=CLASS[,TRAIT]."
        )
    return alias


def _resolve_alias(alias: Alias, list_devices: Callable[[], Sequence[DeviceView]]) -> tuple[str, list[str]]:
    """Return the resource class and the required traits of the devices that `alias` matches."""
    trait_names = filter(None, map(str.strip, alias.traits.split(",")))
    traits = [_normalize_name(name, os_traits.get_traits()) for name in trait_names]
    vendor_id, product_id = alias.vendor_id.lower(), alias.product_id.lower()
    if not (vendor_id and product_id):
        if not alias.resource_class:
            raise Invalid(f"the alias {alias.name!r} needs both vendor_id and product_id, or a resource_class.")
        return _normalize_name(alias.resource_class, os_resource_classes.STANDARDS), traits
    devices = [device for device in list_devices() if (device.vendor_id, device.product_id) == (vendor_id, product_id)]
    # An alias for a VF has the VF's id, or its PF's on NVIDIA cards. Neither identifies the class of a VF.
    classes = {name for device in devices for name, total in device.total.items() if total == 1}
    classes = {"PGPU"} & classes or classes
    if len(classes) != 1 or alias.device_type == "type-VF":
        raise Invalid(
            f"the alias {alias.name!r} is {vendor_id}:{product_id}, which no host offers whole under one class. Give "
            f"--alias {alias.name}=CLASS[,TRAIT], or --alias {alias.name}={_OMITTED} for a function that goes with "
            "its card, such as a GPU's audio."
        )
    return classes.pop(), [naming.default_traits(Function("", vendor_id, product_id))[0], *traits]


def _normalize_name(name: str, standard_names: Sequence[str]) -> str:
    """Nova puts CUSTOM_ before a class or trait that is not a standard one."""
    name = name.upper()
    return name if name in standard_names else naming.custom(name.removeprefix("CUSTOM_"))
