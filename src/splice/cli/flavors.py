"""splice flavor and splice port"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from splice.cli import names
from splice.cli.output import Json, connect, done, emit, fields, listing, read_text, table, warn
from splice.model.errors import Invalid
lazy from splice.cli import flavor_import, nova_flavors, pci_aliases

if TYPE_CHECKING:
    from splice.hosting import FlavorView, PortView

flavors = typer.Typer(help="Name the CPUs, memory and devices of a guest.", no_args_is_help=True)
ports = typer.Typer(help="Network functions with a MAC address and a VLAN, for instances.", no_args_is_help=True)


_Projects = Annotated[
    list[str] | None, Option("--project", metavar="PROJECT", help="Make it private to this project. May be repeated.")
]


@flavors.command("create")
def create_flavor(
    name: str,
    vcpus: Annotated[int, Option(metavar="N")],
    ram: Annotated[str, Option(metavar="SIZE", help="In MB, or with a unit as in 64G.")],
    disk: Annotated[str, Option(metavar="SIZE", help="In GB, or with a unit as in 2T.")] = "0",
    given: Annotated[
        list[str] | None, Option("--property", metavar="KEY=VALUE", help="One of Nova's extra specs.")
    ] = None,
    description: str | None = None,
    projects: _Projects = None,
    as_json: Json = False,
) -> None:
    """Create a flavor."""
    properties: dict[str, str] = {}
    for key, equals, value in (item.partition("=") for item in given or ()):
        if not equals:
            raise Invalid(f"--property {key} has no value. Write KEY=VALUE, such as resources:PGPU=1.")
        if properties.setdefault(key.strip(), value) != value:
            raise Invalid(f"--property {key} is given twice, with different values. Keep one.")
    flavor = connect().create_flavor(
        name, vcpus, ram, disk, properties, description=description, projects=projects or None
    )
    warn(flavor.warnings)
    emit(flavor, as_json, _flavor)


@flavors.command("import")
def import_flavor(
    file: Annotated[
        Path,
        Argument(help="What `openstack flavor show` or `flavor list --long` printed, or - for standard input."),
    ],
    unset: Annotated[list[str] | None, Option(metavar="KEY", help="Leave this extra spec out.")] = None,
    nova_config: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A nova.conf that defines the PCI aliases.")
    ] = None,
    alias: Annotated[
        list[str] | None,
        Option(metavar="NAME=DEVICE", help="Define a PCI alias as 10de:1eb8, as CLASS,TRAIT... or as none."),
    ] = None,
    projects: _Projects = None,
    as_json: Json = False,
) -> None:
    """Create flavors from Nova's, all or none."""
    text = read_text(file)
    try:
        records = nova_flavors.list_flavor_records(text)
    except Invalid as error:
        raise Invalid(f"{file}: {error}") from None
    configured = [definition for path in nova_config or () for definition in pci_aliases.read_nova_aliases(path)]
    overrides = map(pci_aliases.parse_alias_option, alias or ())
    aliases = pci_aliases.group_by_name(configured) | pci_aliases.group_by_name(overrides)
    imported = flavor_import.import_flavors(connect(), records, aliases, unset or (), projects)
    if len(imported) == 1:
        emit(imported[0], as_json, _flavor)
    else:
        _print_flavors(imported, as_json)


@flavors.command("list")
def list_flavors(as_json: Json = False) -> None:
    """List the flavors."""
    _print_flavors(connect().flavors(), as_json)


def _print_flavors(views: list[FlavorView], as_json: bool) -> None:
    columns: dict[str, Any] = {
        "NAME": lambda f: f.name,
        "VCPUS": lambda f: f.vcpus,
        "RAM": lambda f: f.ram,
        "DISK": lambda f: f.disk,
        "ACCESS": _format_access,
        "PROPERTIES": lambda f: _pairs(f.properties),
    }
    listing(views, as_json, columns, "No flavors. See `splice flavor create`.")


@flavors.command("show")
def show_flavor(name: names.Flavor, as_json: Json = False) -> None:
    """Show a flavor, and the request groups that it stands for."""
    emit(connect().flavor(name), as_json, _flavor)


@flavors.command("delete")
def delete_flavor(name: names.Flavor, as_json: Json = False) -> None:
    """Delete a flavor. Its instances stay as they are."""
    connect().delete_flavor(name)
    done(f"Deleted flavor {name}.", as_json, deleted=name)


@ports.command("create")
def create_port(
    profile: Annotated[
        str, Option(help="A profile that asks for one network function.", autocompletion=names.of("profiles"))
    ],
    name: Annotated[str | None, Argument()] = None,
    mac: Annotated[str | None, Option(help="[default: a new one]")] = None,
    vlan: int | None = None,
    project: Annotated[str | None, Option(help="[default: your own]")] = None,
    as_json: Json = False,
) -> None:
    """Create a port. It takes a device only while it is attached."""
    emit(connect().create_port(profile, name, mac, vlan, project), as_json, _port)


@ports.command("list")
def list_ports(as_json: Json = False) -> None:
    """List the ports."""
    columns = {
        key.upper(): (lambda port, key=key: getattr(port, key))
        for key in ("name", "profile", "mac", "vlan", "instance")
    }
    listing(connect().ports(), as_json, columns, "No ports.")


@ports.command("show")
def show_port(name: names.Port, as_json: Json = False) -> None:
    """Show a port."""
    emit(connect().port(name), as_json, _port)


@ports.command("delete")
def delete_port(name: names.Port, as_json: Json = False) -> None:
    """Delete a port that is not attached."""
    connect().delete_port(name)
    done(f"Deleted port {name}.", as_json, deleted=name)


def _pairs(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def _format_access(flavor: FlavorView) -> str:
    if flavor.disabled:
        return "disabled"
    return "public" if flavor.projects is None else f"private:{','.join(flavor.projects)}"


def _port(port: PortView) -> None:
    fields(name=port.name, uuid=port.uuid, profile=port.profile, MAC=port.mac, VLAN=port.vlan, instance=port.instance)


def _flavor(flavor: FlavorView) -> None:
    cells = {
        f"node_{number}": f"CPUs {cell.cpus} (pinned: {cell.dedicated or 'none'}), {cell.memory_mb} MB"
        for number, cell in enumerate(flavor.cells)
    }
    fields(
        name=flavor.name, description=flavor.description, access=_format_access(flavor),
        size=f"{flavor.vcpus} CPUs, {flavor.ram} MB, {flavor.disk} GB",
        properties=_pairs(flavor.properties), topology="{} sockets, {} cores, {} threads".format(*flavor.topology),
        **cells, device_affinity=flavor.affinity, group_policy="isolate" if flavor.isolate else None,
    )  # fmt: skip
    print()
    columns: dict[str, Any] = {
        "GROUP": lambda g: g.name or "host",
        "RESOURCES": lambda g: _pairs(g.resources),
        "TRAITS": lambda g: " ".join([*g.required, *(f"!{trait}" for trait in g.forbidden)]),
        "NODE": lambda g: g.node,
    }
    table(flavor.groups, columns, "It cannot be translated now. `splice instance create` says why.")
