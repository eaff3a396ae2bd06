"""splice request"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any
from uuid import UUID, uuid4

import typer
from typer import Option

from splice.cli import names
from splice.cli.output import Json, Yes, confirm_erase, connect, done, emit, fields, listing, note, table, working
from splice.model.errors import Conflict, Unavailable

if TYPE_CHECKING:
    from splice.protocol import Binding, FailedDevice, Handle, RequestView

app = typer.Typer(help="Get the devices of a profile, and give them back.", no_args_is_help=True)


@app.command()
def create(
    profile: names.Profile,
    host: Annotated[
        str | None, Option(help="Use this host. [default: Splice chooses]", autocompletion=names.of("hosts"))
    ] = None,
    uuid: Annotated[UUID | None, Option(help="The request's id. Repeating a create with it is safe.")] = None,
    timeout: Annotated[float, Option(help="Seconds to wait for the host to prepare the devices.")] = 300,
    as_json: Json = False,
) -> None:
    """Choose a host, claim and bind its devices, and print how to attach them."""
    client, uuid = connect(), uuid or uuid4()
    try:
        request = client.create_request(profile, host, uuid)
        if request.state == "preparing":
            note(f"Waiting for {request.host} to prepare the devices of request {uuid}...")
            with working("Preparing"):
                request = client.wait(request, timeout)
    except Unavailable as error:
        raise Unavailable(f"{error} To ask again without getting devices twice, add --uuid {uuid}.") from None
    if request.state == "failed":
        client.delete_request(request.uuid)
        raise Conflict(f"The request failed on {request.host} and holds nothing: {request.detail}.")
    emit(request, as_json, show_request)
    if request.state == "preparing":
        raise Unavailable(f"{request.host} is not done yet. Use `splice request show {uuid}`, or delete the request.")


@app.command("list")
def list_requests(as_json: Json = False) -> None:
    """List your project's requests; for an admin, everyone's."""
    columns: dict[str, Any] = {
        "UUID": lambda r: r.uuid,
        "PROFILE": lambda r: r.profile,
        "PROJECT": lambda r: r.project,
        "HOST": lambda r: r.host,
        "STATE": lambda r: r.state,
        "DEVICES": lambda r: " ".join(where(each.handle) for each in r.bindings if each.handle),
    }
    listing(connect().requests(), as_json, columns, "No requests.")


@app.command()
def show(uuid: names.Request, as_json: Json = False) -> None:
    """Show a request, with its attach handles and XML."""
    emit(connect().request(uuid), as_json, show_request)


@app.command()
def delete(uuid: names.Request, yes: Yes = False, as_json: Json = False) -> None:
    """Release a request's devices. Each is offered again once no guest holds it and it is clean.

    An NVMe drive is erased.
    """
    client = connect()
    request = client.request(uuid)
    confirm_erase(request.drives, yes)
    client.delete_request(uuid := request.uuid)
    done(f"Released request {uuid}.", as_json, deleted=uuid)


def where(handle: Handle | None) -> str:
    return str(handle.uuid or handle.address) if handle else ""


def show_request(request: RequestView) -> None:
    fields(request=request.uuid, profile=request.profile, host=request.host, state=request.state, detail=request.detail)
    binding_table(request.bindings)
    print_failed_devices(request.failed_devices)
    if xml := [binding.xml for binding in request.bindings if binding.xml]:
        print("", *xml, sep="\n")


def print_failed_devices(failed_devices: Sequence[FailedDevice]) -> None:
    if failed_devices:
        print()
        table(failed_devices, {"FAILED DEVICE": lambda d: d.name, "REASON": lambda d: d.reason}, "")


def binding_table(bindings: Iterable[Binding]) -> None:
    print()
    columns: dict[str, Any] = {
        "GROUP": lambda b: b.group,
        "CLASS": lambda b: b.resource_class,
        "STATE": lambda b: b.state,
        "TYPE": lambda b: b.handle and b.handle.type,
        "HANDLE": lambda b: where(b.handle),
    }
    table(bindings, columns, "")
