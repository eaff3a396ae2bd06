"""splice host and splice device"""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from splice.cli import names
from splice.cli.output import Json, Yes, confirm_erase, connect, done, emit, fields, table, working
from splice.cli.requests import where
from splice.model.errors import Conflict, Unavailable

if TYPE_CHECKING:
    from splice.protocol import DeviceView, HostView

hosts = typer.Typer(help="See hosts, and take them out of service.", no_args_is_help=True)
devices = typer.Typer(help="See devices, take them out of service, and clean them.", no_args_is_help=True)
_MAX_LISTED_CLASSES = 4


@hosts.command("list")
def list_hosts(as_json: Json = False) -> None:
    """List the hosts."""
    emit(connect().hosts(), as_json, host_table)


@hosts.command("show")
def show_host(name: names.Host, as_json: Json = False) -> None:
    """Show a host."""
    emit(connect().host(name), as_json, _host)


@hosts.command()
def drain(name: names.Host, as_json: Json = False) -> None:
    """Offer nothing more of a host. What is bound stays bound."""
    emit(connect().drain_host(name), as_json, _host)


@hosts.command()
def resume(name: names.Host, as_json: Json = False) -> None:
    """Offer a drained host again."""
    emit(connect().resume_host(name), as_json, _host)


@hosts.command()
def reset(name: names.Host, as_json: Json = False) -> None:
    """Revoke a host's credential. The next agent with its name takes over its devices and bindings."""
    emit(connect().reset_host(name), as_json, _host)


@hosts.command("delete", hidden=True)
@hosts.command()
def retire(
    name: names.Host,
    force: Annotated[bool, Option("--force", help="Also end the bindings and allocations on this host.")] = False,
    as_json: Json = False,
) -> None:
    """Remove a host and its devices for good."""
    connect().retire_host(name, force)
    done(f"Retired host {name}.", as_json, retired=name)


@devices.command("list")
def list_devices(
    host: Annotated[str | None, Option(help="Only this host's.", autocompletion=names.of("hosts"))] = None,
    as_json: Json = False,
) -> None:
    """List the devices."""
    with working("Listing the devices"):
        found = connect().devices(host)
    emit(found, as_json, device_table)


@devices.command("show")
def show_device(name: names.Device, as_json: Json = False) -> None:
    """Show a device, and who holds its units."""
    emit(connect().device(name), as_json, _device)


@devices.command()
def disable(name: names.Device, as_json: Json = False) -> None:
    """Offer nothing more of a device. What is bound stays bound."""
    emit(connect().disable_device(name), as_json, _device)


@devices.command()
def enable(name: names.Device, as_json: Json = False) -> None:
    """Offer a disabled device again."""
    emit(connect().enable_device(name), as_json, _device)


@devices.command()
def clean(
    name: names.Device,
    timeout: Annotated[float, Option(help="Seconds to wait for the result. Cleaning goes on after that.")] = 60,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Clean the quarantined units of a device. For a disk this erases it."""
    client = connect()
    if (device := client.device(name)).holds_data:
        confirm_erase([device.name], yes)
    deadline = time.monotonic() + timeout
    device = client.clean_device(device.uuid)
    with working(f"Cleaning {device.name}"):
        while any(unit.state == "cleaning" for unit in device.units) and time.monotonic() < deadline:
            time.sleep(0.2)
            device = client.device(device.uuid)
    emit(device, as_json, _device)
    if device.state == "quarantined":
        raise Conflict(f"Cleaning failed, so {device.name} stays in quarantine.")
    if any(unit.state == "cleaning" for unit in device.units):
        raise Unavailable(
            f"{device.name} is not clean yet, and cleaning goes on. `splice device show` says how far it is."
        )


@devices.command("delete", hidden=True)
@devices.command()
def forget(name: names.Device, as_json: Json = False) -> None:
    """Remove the record of a missing device."""
    connect().forget_device(name)
    done(f"Forgot device {name}.", as_json, deleted=name)


def host_table(found: Iterable[HostView]) -> None:
    columns: dict[str, Any] = {
        "NAME": lambda h: h.name,
        "STATE": lambda h: h.state,
        "DEVICES": lambda h: h.devices,
        "FREE": _summarize_free,
        "DETAIL": lambda h: h.detail,
    }
    table(found, columns, "No hosts. Start `splice agent` on one, or try `splice simulate gpu`.")


def device_table(found: Iterable[DeviceView]) -> None:
    columns: dict[str, Any] = {
        "NAME": lambda d: d.name,
        "KIND": lambda d: d.kind,
        "MODEL": _model,
        "NUMA": lambda d: d.numa_node,
        "STATE": _format_state,
        "FREE": _summarize_free,
        "DETAIL": lambda d: d.detail,
    }
    table(found, columns, "No devices. Select some in an agent's configuration; `splice discover` shows how.")


def _free(view: HostView | DeviceView) -> str:
    return ", ".join(f"{view.free[name]}/{total} {name}" for name, total in view.total.items())


def _summarize_free(view: HostView | DeviceView) -> str:
    """A host with vGPUs has dozens of classes, which only `show` and `--json` list in full."""
    amounts = sorted(_free(view).split(", "), key=lambda amount: " CUSTOM_" in amount)
    hidden_count = len(amounts) - _MAX_LISTED_CLASSES
    return ", ".join(amounts if hidden_count < 2 else [*amounts[:_MAX_LISTED_CLASSES], f"and {hidden_count} more"])


def _format_state(device: DeviceView) -> str:
    return f"{device.state}, failed" if device.failure and device.state != "missing" else device.state


def _model(device: DeviceView) -> str:
    return device.model or f"{device.vendor_id}:{device.product_id}".strip(":")


def _host(host: HostView) -> None:
    fields(
        name=host.name, uuid=host.uuid, state=host.state, detail=host.detail, provider=host.provider,
        devices=host.devices, free=_free(host),
        for_guests=", ".join(f"{amount} {name}" for name, amount in host.room.items()) or None,
    )  # fmt: skip
    if host.failed_devices:
        print()
        table(host.failed_devices, {"FAILED DEVICE": lambda d: d.name, "REASON": lambda d: d.reason}, "")


def _device(device: DeviceView) -> None:
    cleaning = device.last_cleaning
    fields(
        name=device.name, uuid=device.uuid, kind=device.kind, vendor=device.vendor, model=_model(device),
        NUMA_node=device.numa_node, root_port=device.root_port, switch=device.switch, state=_format_state(device),
        region=" or ".join(device.region) or None, bitstream=device.bitstream, card=device.card,
        detail=device.detail, free=_free(device), traits=" ".join(device.traits), providers=" ".join(device.providers),
        last_cleaned_by=cleaning and cleaning.method, known_to_clear=cleaning and cleaning.clears,
    )  # fmt: skip
    if device.units:
        print()
        columns: dict[str, Any] = {
            "CLASS": lambda u: u.resource_class,
            "STATE": lambda u: u.state,
            "HANDLE": lambda u: where(u.handle),
            "CONSUMER": lambda u: u.consumer,
            "DETAIL": lambda u: u.detail,
        }
        table(device.units, columns, "")
