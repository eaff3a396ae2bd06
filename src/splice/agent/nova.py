"""Which devices Nova's own configuration on this host claims."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from splice.agent.machine import Fault, Machine, describe_error, target
from splice.agent.scan import MDEV_PARENTS, Function
from splice.hostdev import FIELDS

_SPECS = {("pci", "device_spec"), ("pci", "passthrough_whitelist"), ("default", "pci_passthrough_whitelist")}
_TYPES = {("devices", "enabled_mdev_types"), ("devices", "enabled_vgpu_types")}


class NovaClaims:
    """Reads `locations`, which are files, or directories of *.conf files."""

    def __init__(self, machine: Machine, locations: Iterable[str]) -> None:
        self._machine = machine
        self._specs: list[tuple[str, dict[str, Any]]] = []
        self._types: dict[str, str] = {}
        self._parents: dict[str, set[str]] = defaultdict(set)
        try:
            for location in locations:
                names = machine.names(location)
                for path in [f"{location}/{name}" for name in names if name.endswith(".conf")] if names else [location]:
                    try:
                        self._read(path)
                    except IsADirectoryError:
                        continue
                    except (ValueError, TypeError) as error:
                        raise _unclear(path, error) from None
        except OSError as error:
            raise Fault(f"Cannot tell which devices Nova claims. {describe_error(error)}") from None

    def _read(self, path: str) -> None:
        for section, key, value in _options(self._machine.document(path).decode("utf-8-sig", "replace")):
            if (section.lower(), key) in _SPECS and value:
                specs = json.loads(value)
                self._specs += [(path, dict(spec)) for spec in (specs if isinstance(specs, list) else [specs])]
            elif (section.lower(), key) in _TYPES:
                self._types |= dict.fromkeys(re.findall(r"[^\s,]+", value), path)
            elif key == "device_addresses":
                self._parents[section.partition("_")[2]] |= set(re.findall(r"[^\s,]+", value.lower()))

    @property
    def manages_mdevs(self) -> bool:
        return bool(self._types)

    def claim(self, function: Function) -> str | None:
        for path, spec in self._specs:
            try:
                if self._matches(spec, function):
                    return f"Nova claims {function.address} by `device_spec` in {path}. Remove it there first."
            except (ValueError, TypeError, AttributeError, re.error) as error:
                raise _unclear(path, error) from None
        types = self._types and self._machine.names(f"{MDEV_PARENTS}/{function.address}/mdev_supported_types")
        for name, path in self._types.items():
            # A type that lists no addresses is Nova's default for every parent.
            if function.address in self._parents[name] or (not self._parents[name] and name in types):
                return f"Nova claims {function.address} by `enabled_mdev_types` in {path}. Remove it there first."
        return None

    def _matches(self, spec: dict[str, Any], function: Function) -> bool:
        if not function.vendor_id:
            return False
        address = spec.get("address") or "*"
        if "devname" in spec and not (address := target(self._machine, f"/sys/class/net/{spec['devname']}/device")):
            return False
        return (
            _same(spec.get("vendor_id", "*"), function.vendor_id)
            and _same(spec.get("product_id", "*"), function.product_id)
            and any(_covers(address, own) for own in (function.address, function.parent) if own)
        )


def _covers(pattern: str | dict[str, str], address: str) -> bool:
    fields = re.split("[:.]", address)
    if isinstance(pattern, dict):
        return all(re.match(pattern.get(name, ""), field) for name, field in zip(FIELDS, fields, strict=True))
    head, _, function = pattern.partition(".")
    return all(map(_same, [*["*", "*", *head.split(":")][-3:], function], fields, strict=False))


def _same(pattern: str, field: str) -> bool:
    return pattern.strip() in ("", "*") or int(pattern, 16) == int(field, 16)


def _options(content: str) -> Iterator[tuple[str, str, str]]:
    """Section, key and value. configparser would keep only the last of a repeated key, and Nova keeps them all."""
    section = ""
    for line in re.sub(r"\r?\n[ \t]+(?=\S)", " ", re.sub(r"(?m)^[ \t]*[#;].*", "", content)).splitlines():
        if header := re.fullmatch(r"\[(.*)\]", line.strip()):
            section = header[1]
        elif option := re.fullmatch(r"""(\w+)\s*[=:]\s*(["']?)(.*)\2""", line.strip()):
            yield section, option[1], option[3]


def _unclear(path: str, error: Exception) -> Fault:
    return Fault(f"Cannot tell which devices Nova claims in {path}: {error}. Repair it, or set `nova_config`.")
