"""Reading and editing single elements of a domain's XML."""

import re
from xml.etree.ElementTree import Element, SubElement

from splice.agent.machine import Fault

ALIAS_PREFIX = "ua-splice-"  # libvirt keeps an alias that starts with ua-
MARK = "{urn:splice:instance:1}instance"  # in <metadata>; its text is the instance's uuid


def get_alias(element: Element) -> str:
    """Return the alias of a device that Splice added, or else an empty string."""
    alias = element.find("alias")
    name = "" if alias is None else alias.get("name", "")
    return name if name.startswith(ALIAS_PREFIX) else ""


def ensure_child(parent: Element, tag: str) -> Element:
    child = parent.find(tag)
    return SubElement(parent, tag) if child is None else child


def remove_all(root: Element, path: str) -> None:
    matches = root.findall(path)
    for parent in root.findall(f"{path}/.."):
        parent[:] = [child for child in parent if child not in matches]


def get_integer(element: Element, attribute: str) -> int:
    return int(element.get(attribute, "0"), 0)


def get_kib(element: Element | None, attribute: str | None = None) -> int:
    """Return the size in the text or `attribute` of `element`, scaled by its `unit`. An absent size is 0."""
    if element is None:
        return 0
    value, unit = (element.get(attribute) if attribute else element.text) or "0", element.get("unit", "KiB")
    match = re.fullmatch(r"(?:bytes?|b)|([kmgtpe])(ib|b|)", unit.lower())
    if not match or not value.strip().isdecimal():
        raise Fault(f"The size {value!r} {unit} of <{element.tag}> is not valid. Give an integer and a unit like GiB.")
    scale: int = (1000 if match[2] == "b" else 1024) ** ("kmgtpe".index(match[1]) + 1) if match[1] else 1
    return -(-int(value) * scale // 1024)


def set_kib(element: Element, kib: int) -> None:
    element.text = str(kib)
    element.set("unit", "KiB")


def is_x86_64(domain: Element) -> bool:
    """Whether the guest is a 64-bit PC. libvirt fills in `arch` when it defines the domain."""
    return any(os_type.get("arch", "x86_64") == "x86_64" for os_type in domain.iterfind("os/type"))
