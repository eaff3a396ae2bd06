"""splice instance"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from uuid import UUID, uuid4

import typer
from typer import Option

from splice.cli import names
from splice.cli.output import Json, Yes, confirm_erase, connect, done, emit, fields, note, read_text, table
from splice.cli.requests import binding_table, print_failed_devices, where
from splice.model.errors import Conflict, Unavailable

if TYPE_CHECKING:
    from splice.client import Client
    from splice.hosting import InstanceView

app = typer.Typer(help="Run guests on libvirt hosts, with the right devices.", no_args_is_help=True)
Force = Annotated[bool, Option("--force", help="Power the guest off, rather than ask it to shut down.")]
Host = Annotated[str | None, Option(help="[default: Splice chooses]", autocompletion=names.of("hosts"))]
Profile = Annotated[str | None, Option(autocompletion=names.of("profiles"))]
Port = Annotated[str | None, Option(autocompletion=names.of("ports"))]
Flavor = Annotated[str, Option(autocompletion=names.of("flavors"))]
Timeout = Annotated[float, Option(help="Seconds to wait. The operation goes on after that.")]


@app.command()
def create(
    name: str,
    flavor: Flavor,
    xml: Annotated[Path | None, Option(metavar="FILE", help="A new domain. [default: adopt the domain NAME]")] = None,
    host: Host = None,
    port: Annotated[
        list[str] | None, Option(help="Attach this port. May be repeated.", autocompletion=names.of("ports"))
    ] = None,
    count: Annotated[int, Option(help="Make NAME-1, NAME-2 and so on: all of them, or none.")] = 1,
    start: Annotated[bool, Option("--start", help="Start it too.")] = False,
    project: Annotated[str | None, Option(help="[default: your own]")] = None,
    uuid: Annotated[UUID | None, Option(help="Repeating a create with it is safe.")] = None,
    timeout: Timeout = 600,
    as_json: Json = False,
) -> None:
    """Put a guest on a host that has its flavor's CPUs, memory and devices."""
    client, domain = connect(), None if xml is None else read_text(xml)
    made = client.create_instances(name, flavor, domain, host, port or (), count, start, project, uuid or uuid4())
    ended = [_follow(client, instance, timeout) or instance for instance in made]
    if failed := [instance for instance in ended if instance.state == "failed"]:
        for instance in ended:  # the server undoes the others; then only their records are left
            _follow(client, client.instance(instance.uuid), timeout)
            if client.instance(instance.uuid).state == "failed":
                _follow(client, client.delete_instance(instance.uuid), timeout)
        raise Conflict(f"{failed[0].name}: {failed[0].failure} Nothing was kept.")
    _print_overrides(override for instance in ended for override in instance.overrides)
    emit(ended, as_json, _table) if count > 1 else emit(ended[0], as_json, _show)


@app.command("list")
def list_instances(as_json: Json = False) -> None:
    """List your project's instances; for an admin, everyone's."""
    emit(connect().instances(), as_json, _table)


@app.command()
def show(name: names.Instance, as_json: Json = False) -> None:
    """Show an instance, with its devices."""
    emit(connect().instance(name), as_json, _show)


@app.command()
def start(
    name: names.Instance,
    replace_devices: Annotated[
        bool, Option("--replace-devices", help="Exchange missing and failed devices for free ones of the same host.")
    ] = False,
    yes: Yes = False,
    timeout: Timeout = 600,
    as_json: Json = False,
) -> None:
    """Start a guest, with every device that it should have."""
    if replace_devices:
        _confirm_action(name, "replace_devices", yes)
    _act(name, "start", timeout, as_json, replace_devices=replace_devices)


@app.command()
def stop(name: names.Instance, force: Force = False, timeout: Timeout = 600, as_json: Json = False) -> None:
    """Shut a guest down. It keeps its devices."""
    _act(name, "stop", timeout, as_json, force=force)


@app.command()
def attach(
    name: names.Instance, profile: Profile = None, port: Port = None, timeout: Timeout = 600, as_json: Json = False
) -> None:
    """Give a running or stopped guest the devices of a profile, or a port."""
    _act(name, "attach", timeout, as_json, profile=profile, port=port)


@app.command()
def detach(
    name: names.Instance,
    profile: Profile = None,
    port: Port = None,
    yes: Yes = False,
    timeout: Timeout = 600,
    as_json: Json = False,
) -> None:
    """Take an attached profile or port out of a guest, and release it. An NVMe drive is erased."""
    if profile and not port:
        client = connect()
        attachments = [each for each in client.instance(name).attachments if not each.port]
        if any(each.drives for each in attachments):
            profile_name = client.profile(profile).name  # `profile` may be a uuid
            for attachment in [each for each in attachments if each.profile == profile_name][-1:]:
                confirm_erase(attachment.drives, yes)
    _act(name, "detach", timeout, as_json, profile=profile, port=port)


@app.command()
def resize(
    name: names.Instance,
    flavor: Flavor,
    host: Host = None,
    force: Force = False,
    timeout: Timeout = 600,
    as_json: Json = False,
) -> None:
    """Restart a guest with another flavor. Then confirm or revert."""
    _act(name, "resize", timeout, as_json, flavor=flavor, host=host, force=force)


@app.command()
def move(
    name: names.Instance, host: Host = None, force: Force = False, timeout: Timeout = 600, as_json: Json = False
) -> None:
    """Restart a guest on another host. Its disks must be on shared storage. Then confirm or revert."""
    _act(name, "move", timeout, as_json, host=host, force=force)


@app.command()
def confirm(name: names.Instance, yes: Yes = False, as_json: Json = False) -> None:
    """Keep a resize or move, and release what the guest had before. An NVMe drive that it gave up is erased."""
    _confirm_action(name, "confirm", yes)
    _act(name, "confirm", 0, as_json)


@app.command()
def revert(
    name: names.Instance, force: Force = False, yes: Yes = False, timeout: Timeout = 600, as_json: Json = False
) -> None:
    """Take a guest back to where and what it was before a resize or move. An NVMe drive that it gained is erased."""
    _confirm_action(name, "revert", yes)
    _act(name, "revert", timeout, as_json, force=force)


@app.command()
def delete(name: names.Instance, yes: Yes = False, timeout: Timeout = 600, as_json: Json = False) -> None:
    """Power off and undefine a guest, or give an adopted one back. Disk images stay, and NVMe drives are erased."""
    _confirm_action(name, "delete", yes)
    client = connect()
    instance = client.delete_instance(name)
    if left := _follow(client, instance, timeout):
        raise Conflict(str(left.failure))
    done(f"{'Gave back' if instance.adopted else 'Deleted'} instance {name}.", as_json, deleted=instance.uuid)


def _confirm_action(name: str, action: str, yes: bool) -> None:
    confirm_erase(connect().instance(name).erases.get(action, ()), yes)


def _act(name: str, action: str, timeout: float, as_json: bool, **change: Any) -> None:
    client = connect()
    instance = _follow(client, client.act(name, action, **change), timeout)
    if instance is None or instance.failure:
        raise Conflict(str(instance.failure) if instance else f"{name} was deleted meanwhile.")
    _print_overrides(instance.overrides if action in ("resize", "move") else ())
    emit(instance, as_json, _show)


def _follow(client: Client, instance: InstanceView, timeout: float) -> InstanceView | None:
    ended = client.finish(instance, timeout, lambda at: note(f"{instance.name}: [{at.done + 1}/{at.steps}] {at.step}"))
    if ended and ended.progress:
        raise Unavailable(f"{ended.name} is not done yet, and goes on. `splice instance show` says how far it is.")
    return ended


def _table(instances: list[InstanceView]) -> None:
    columns: dict[str, Any] = {
        "NAME": lambda i: i.name,
        "FLAVOR": lambda i: i.flavor,
        "PROJECT": lambda i: i.project,
        "HOST": lambda i: i.host,
        "STATE": lambda i: i.state + ", unconfirmed" * bool(i.unconfirmed) + ", device failed" * bool(i.failed_devices),
        "DEVICES": lambda i: " ".join(where(each.handle) for each in i.bindings if each.handle),
    }
    table(instances, columns, "No instances. See `splice instance create`.")


def _print_overrides(overrides: Iterable[str]) -> None:
    for override in dict.fromkeys(overrides):
        note(f"Overridden in the domain's XML: {override}.")


def _show(instance: InstanceView) -> None:
    attached = ", ".join(f"port {each.port}" if each.port else each.profile for each in instance.attachments)
    fields(
        name=instance.name, uuid=instance.uuid, flavor=instance.flavor, host=instance.host, state=instance.state,
        detail=instance.detail, doing=instance.progress and f"{instance.progress.operation}: {instance.progress.step}",
        failure=instance.failure, changed=instance.drift, adopted="yes" if instance.adopted else None,
        unconfirmed=instance.unconfirmed and f"it was {instance.unconfirmed}, which is held until confirm or revert",
        confirmed_automatically=instance.confirm_at and f"at {instance.confirm_at:%Y-%m-%d %H:%M:%S} UTC",
        host_nodes=" ".join(map(str, instance.nodes)) or None, host_CPUs=" ".join(dict.fromkeys(instance.pins)) or None,
        attached=attached or None,
        **{f"{action}_erases": ", ".join(drives) for action, drives in instance.erases.items()},
    )  # fmt: skip
    if instance.bindings:
        binding_table(instance.bindings)
    print_failed_devices(instance.failed_devices)
