"""The agent's configuration: where the server is, and which devices the operator hands over."""

import re
import tomllib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import os_resource_classes
import os_traits
from msgspec import Meta, Struct, field
from msgspec.structs import fields

from splice import cpus
from splice.agent.clean_command import parse_clean_command
from splice.agent.scan import Function
from splice.model.errors import Invalid, suggestion
from splice.model.settings import parse_settings
from splice.protocol import HostName

Words = str | tuple[str, ...]  # a list of one may be written without its brackets


class Selector(Struct, forbid_unknown_fields=True, dict=True):
    """One `[[device]]` table. A card must match all of `address`, `id` and `parent` that are given."""

    address: Words = ()
    id: Words = ()
    parent: str | None = None
    driver: str | None = None
    resource_class: str | None = None
    traits: Words = ()
    physnet: Annotated[str, Meta(min_length=1, max_length=200)] | None = None
    vfs: Annotated[int, Meta(ge=0, le=4096)] = 0
    pf_class: str | None = None
    mdev_types: Words = ()
    vgpu: Literal["equal", "mixed", "mig"] | None = None
    vgpu_types: Words = ()
    vgpu_default: str | None = None
    qat_services: str | None = None
    program_timeout: Annotated[float, Meta(gt=0, le=3600)] = 240  # Nova waits 300 s for a bind
    card: Annotated[str, Meta(min_length=1, max_length=200)] | None = None
    nic_class: str | None = None
    nic_traits: Words = ()
    nvlink: Annotated[str, Meta(min_length=1, max_length=200)] | None = None
    keep_ready: bool = True
    take_over: bool = False
    allow_unsafe_isolation: bool = False
    reset: bool = True
    clean_command: Words = ()
    clean_timeout: Annotated[float, Meta(gt=0, le=1e6)] = 24 * 3600

    def __post_init__(self) -> None:
        self.address = tuple(map(pci_address, _words(self.address)))
        self.id = tuple(map(pci_id, _words(self.id)))
        for key in ("traits", "nic_traits"):
            setattr(self, key, tuple(_symbol(key, name, os_traits.get_traits()) for name in _words(getattr(self, key))))
        self.mdev_types = tuple(dict.fromkeys(_words(self.mdev_types, r"\s*,\s*")))
        self.vgpu_types = tuple(_words(self.vgpu_types, r"\s*,\s*"))
        for key in ("resource_class", "pf_class", "nic_class"):
            if (name := getattr(self, key)) is not None:
                setattr(self, key, _symbol(key, name, os_resource_classes.STANDARDS))
        self.clean_command = parse_clean_command(self.clean_command)
        for wrong, fix in (
            (not (self.address or self.id or self.parent or self.driver == "fake"), "Give `address`, `id` or `parent`"),
            (self.parent and not self.mdev_types, "`parent` needs `mdev_types`, which `splice discover` lists"),
            (self.vfs and self.mdev_types, "Give `vfs` or `mdev_types`, not both"),
            (not self.vgpu and (self.vgpu_types or self.vgpu_default), 'Add `vgpu = "equal"`, "mixed" or "mig"'),
            (self.vgpu and (self.vfs or self.mdev_types), "`vgpu` sets up VFs and mdevs itself; give only that"),
            (self.vgpu and self.resource_class, "With `vgpu`, each type has its own class; remove `resource_class`"),
            (self.pf_class and not self.vfs, "`pf_class` needs `vfs`; a whole card takes `resource_class`"),
            (self.resource_class and len(self.mdev_types) > 1, "`resource_class` can name only one of `mdev_types`"),
            (self.nic_class and self.vfs < 2, "`nic_class` needs `vfs`: one for the region, and the rest are NICs"),
            (self.nic_traits and not self.nic_class, "`nic_traits` needs `nic_class`; a plain NIC takes `traits`"),
            (not self.reset and not self.clean_command, "`reset = false` needs a `clean_command` in its place"),
        ):
            if wrong:
                raise ValueError(fix)

    @cached_property
    def explicit_keys(self) -> list[str]:
        """The keys that the table sets. `load` replaces this, since only the file shows an explicit default."""
        return [key.name for key in fields(self) if getattr(self, key.name) != key.default]

    def matches(self, card: Function) -> bool:
        ids = {f"{card.vendor_id}:{card.product_id}", f"{card.vendor_id}:*"}
        return (
            bool(self.address or self.id or self.parent)
            and (not self.address or card.address in self.address)
            and (not self.id or not ids.isdisjoint(self.id))
            and self.parent in (None, card.address)
        )


class Guests(Struct, forbid_unknown_fields=True):
    """The `[libvirt]` table, with which the host runs standalone instances."""

    uri: str = "qemu:///system"
    dedicated_cpus: str = ""
    shared_cpus: str | None = None  # all others
    cpu_allocation_ratio: Annotated[float, Meta(gt=0, le=1000)] = 4.0
    reserved_memory_mb: Annotated[int, Meta(ge=0)] = 2048
    disk_gb: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    shared_storage: Words = ()
    shutdown_seconds: Annotated[float, Meta(gt=0, le=3600)] = 60
    detach_seconds: Annotated[float, Meta(gt=0, le=3600)] = 30

    def __post_init__(self) -> None:
        self.shared_storage = _parse_paths("shared_storage", self.shared_storage)
        if both := cpus.parse(self.dedicated_cpus) & cpus.parse(self.shared_cpus or ""):
            raise ValueError(f"`dedicated_cpus` and `shared_cpus` both have {cpus.spell(both)}. Give each CPU to one")


class Config(Struct, forbid_unknown_fields=True):
    url: str | tuple[str, ...] | None = None
    ca_file: str | None = None  # the CA that signed the server's certificate, if the system does not trust it
    token_file: str | None = None
    name: HostName | None = None
    state: str | None = None
    scan_interval: Annotated[float, Meta(ge=0.1, le=3600)] = 10
    libvirt_folders: Words | None = None  # by default as in `ServicePaths`
    nova_config: Words | None = None
    libvirt: Guests | None = None
    selectors: tuple[Selector, ...] = field(default=(), name="device")

    def __post_init__(self) -> None:
        for key in ("libvirt_folders", "nova_config"):
            if (paths := getattr(self, key)) is not None:
                setattr(self, key, _parse_paths(key, paths))


def load[T](path: Path, kind: type[T]) -> T:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}.") from None
    settings = parse_settings(content, kind, str(path))
    tables = tomllib.loads(content.decode("utf-8-sig")).get("device", ())
    for selector, table in zip(getattr(settings, "selectors", ()), tables, strict=False):
        selector.explicit_keys = list(table)
    return settings


def pci_address(typed: str) -> str:
    """The kernel's spelling of an address as lspci, nvidia-smi or libvirt prints it."""
    parts = re.fullmatch(
        r"(?:pci_)?(?:([0-9a-f]{1,8})[:_])?([0-9a-f]{1,2})[:_]([01]?[0-9a-f])[._]([0-7])",
        typed.lower().replace("0x", ""),
    )
    if not parts:
        raise ValueError(f"`address` {typed!r} is not a PCI address. Write it as 0000:41:00.0 or 41:00.0")
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(part, 16) for part in parts.groups("0")))


def pci_id(typed: str) -> str:
    parts = re.fullmatch(r"\[?([0-9a-f]{4}:(?:[0-9a-f]{4}|\*))\]?", typed.lower().replace("0x", ""))
    if not parts:
        raise ValueError(f"`id` {typed!r} is not a vendor and product id. Write it as 10de:2330 or 10de:*")
    return parts[1]


def _words(value: Words, between: str = r"[\s,]+") -> list[str]:
    words = re.split(between, value.strip()) if isinstance(value, str) else value
    return [word.strip() for word in words]


def _parse_paths(key: str, value: Words) -> tuple[str, ...]:
    paths = tuple(path.strip() for path in ((value,) if isinstance(value, str) else value))
    for path in paths:
        if not path.startswith("/") or re.search(r"[,\s]/", path):
            raise ValueError(f'`{key}` {path!r} is not one absolute path. Write it as "/srv" or ["/srv", "/mnt"]')
    return paths


def _symbol(key: str, typed: str, standard: Iterable[str]) -> str:
    name = typed.strip().upper()
    if not re.fullmatch(r"CUSTOM_[A-Z0-9_]{1,248}", name) and name not in standard:
        hint = suggestion(name, standard) or " A name of your own is CUSTOM_ followed by A-Z, 0-9 and _"
        raise ValueError(f"`{key}` {typed!r} is not a standard name.{hint}")
    return name
